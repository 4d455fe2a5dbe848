"""A recipe is the folder that a run's volunteers train with, as the organiser has signed it."""
