"""`check` in a process of its own, for a caller whose process is training.

Reading a target changes PyTorch's default dtype for a moment, which would disturb the steps.
"""

import warnings
from pathlib import Path

import anyio

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Checked, Emit, Event
from asyncdflash.runtime.child import Channel, child_process


async def check_in_child(settings: Settings, emit: Emit, dump: Path | None) -> Checked:
    """Run `check` in a child process, with its events, its result and its errors as they are."""
    async with child_process(__name__) as (process, channel):
        channel.send((settings, dump))
        try:
            while isinstance(message := await channel.receive(), Event):
                emit(message)
        except EOFError:
            raise RunError(f"check's process ended with status {await process.wait()}") from None
    checked, error = message
    if error:
        raise error
    assert isinstance(checked, Checked)
    return checked


async def _main() -> None:
    """Send the parent each event, and then the pair of the result and the error."""
    from asyncdflash.run import commands

    channel = await Channel.to_parent()
    settings, dump = await channel.receive()
    try:
        channel.send((await commands.check(settings, channel.send, dump), None))
    # Subclasses with other arguments could not be unpickled.
    except InputError as error:
        channel.send((None, InputError(error.problem, setting=error.setting, cause=error.cause)))
    except RunError as error:
        channel.send((None, RunError(str(error), cause=error.cause)))
    await channel.close()


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The library prints nothing.
    anyio.run(_main)
