"""A network link on loopback: `slow_link.py PORT ROUND_TRIP` prints a port that leads there."""

import asyncio
import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator

BYTES_PER_SECOND = 100e6  # In each direction, for all connections together.
ROUND_TRIP = 0.030
BLOCK = 1 << 18
BLOCKS_UNDER_WAY = 24  # A connection's window: twice what the link holds.


class Direction:
    def __init__(self, round_trip: float) -> None:
        self._round_trip = round_trip
        self._free_at = 0.0

    def arrival(self, size: int) -> float:
        self._free_at = max(self._free_at, time.monotonic()) + size / BYTES_PER_SECOND
        return self._free_at + self._round_trip / 2

    async def carry(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(BLOCKS_UNDER_WAY)

        async def send() -> None:
            with contextlib.suppress(OSError):
                while block := await source.read(BLOCK):
                    await under_way.put((self.arrival(len(block)), block))
            await under_way.put((0, b""))

        sending = asyncio.create_task(send())
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while (next_one := await under_way.get())[1]:
                await asyncio.sleep(next_one[0] - time.monotonic())
                sink.write(next_one[1])
                await sink.drain()
        sending.cancel()


async def serve(port: int, round_trip: float) -> None:
    up, down = Direction(round_trip), Direction(round_trip)

    async def connect(requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        await asyncio.sleep(round_trip)  # The handshake.
        replies, server = await asyncio.open_connection("127.0.0.1", port, limit=BLOCK)
        await asyncio.gather(up.carry(requests, server), down.carry(replies, client))

    listener = await asyncio.start_server(connect, "127.0.0.1", 0, limit=BLOCK)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await listener.serve_forever()


@contextlib.contextmanager
def before(port: int, round_trip: float = ROUND_TRIP) -> Iterator[int]:
    """Runs a link in a process of its own, and gives its port."""
    command = [sys.executable, __file__, str(port), str(round_trip)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as link:
        try:
            assert link.stdout is not None
            yield int(link.stdout.readline())
        finally:
            link.kill()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2])))
