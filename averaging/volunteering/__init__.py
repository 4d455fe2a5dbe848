"""What `peermean join` keeps and decides on a volunteer's machine."""
