"""A trainer's process without torch, which a request's fields command.

With "export" it offers that drafter, and "heartbeat" sets its heartbeats' fields. Any other
exchange is echoed as a notice, read into a sample.
"""

import json
from contextlib import suppress
from pathlib import Path

import anyio

from asyncdflash import Exported, Notice, Planned, Sample
from asyncdflash.online.messages import Exchange, Failure, Heartbeat
from asyncdflash.runtime.child import Channel

PLAN = {"steps": None, "first_step": 0, "samples": 0, "row_length": 1, "rows_per_step": 1}
PLAN |= {"anchors": 1, "lr": 1, "parameters": 1, "graphs": "eager"}
HEARTBEAT = {}


async def beat(channel):
    while True:
        channel.send(Heartbeat({}, **HEARTBEAT))
        await anyio.sleep(0.05)


def obey(exchange):
    request = json.loads(exchange.request)
    if "export" in request:
        return Exported(step=1, drafter=Path(request["export"]), improved=True)
    if "heartbeat" in request:
        HEARTBEAT.update(request["heartbeat"])
        return Heartbeat({}, **HEARTBEAT)
    if "fail" in request:
        return Failure("out of memory", is_final=request["fail"] == "for good")
    sample = Sample.from_completion(request, exchange.response.decode())
    text = sample.messages[-1]["content"] if sample.messages else sample.text[-1]
    return Notice(message=json.dumps([text, sample.reply_ids, sample.finished]))


async def main():
    channel = await Channel.to_parent()
    settings = (await channel.receive()).settings
    channel.send(Planned(**PLAN))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(beat, channel)
        with suppress(EOFError):
            while isinstance(message := await channel.receive(), Exchange):
                channel.send(obey(message))
        tasks.cancel_scope.cancel()
    settings.output.with_name("saved").write_text(settings.drafter.model or "")


if __name__ == "__main__":
    anyio.run(main)
