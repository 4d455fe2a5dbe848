"""What our DHT node reveals of itself, and how its traffic counts towards a cap."""

from typing import Any

from peers.transport.cap import Cap
from peers.transport.hivemind_parts import AuthorizerBase, dht_pb2


class DhtTraffic(AuthorizerBase):  # type: ignore[misc]
    """hivemind shows an authorizer every request and answer, in both directions."""

    def __init__(self, *, is_listed: bool) -> None:
        self.cap: Cap | None = None
        self._is_listed = is_listed

    async def sign_request(self, request: Any, service_public_key: object) -> None:
        if not self._is_listed:  # a node enters a caller into its routing table only if the request names it
            request.ClearField("peer")
        if self.cap:
            await self.cap.up.carry(request.ByteSize())

    async def validate_response(self, response: Any, request: Any) -> bool:
        if self.cap:
            await self.cap.down.carry(response.ByteSize())
        return True

    async def validate_request(self, request: Any) -> bool:
        return True

    async def sign_response(self, response: Any, request: Any) -> None:
        if self.cap is None:
            return
        if self.cap.admits_stranger(request.ByteSize() + response.ByteSize()):
            await self.cap.down.carry(request.ByteSize())
            await self.cap.up.carry(response.ByteSize())
        elif isinstance(response, dht_pb2.FindResponse):
            for result in response.results:
                result.Clear()  # which reads as "not found", so the caller asks another node
