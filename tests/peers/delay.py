"""delay.py MILLISECONDS: relays port 7461 to 7460, late in each direction. The lab's kernel may lack netem."""

import asyncio
import contextlib
import sys


async def relay(reader, writer):
    loop, delay = asyncio.get_running_loop(), float(sys.argv[1]) / 1000
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)


async def serve(reader, writer):
    with contextlib.suppress(OSError):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", 7460)
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))
    writer.close()


async def main():
    await (await asyncio.start_server(serve, "0.0.0.0", 7461)).serve_forever()


asyncio.run(main())
