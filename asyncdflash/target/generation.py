"""A target's generation config: its sampling parameters and its end tokens."""

from typing import Annotated, Any

import transformers
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from asyncdflash.errors import InputError
from asyncdflash.target.hub import has_file, read_json
from asyncdflash.target.loading import LoadFault

_GENERATION_FILE = "generation_config.json"


class GenerationDefaults(BaseModel):
    """The keys that vLLM takes from a generation config, within its bounds, and `do_sample`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    eos_token_id: int | list[NonNegativeInt] | None = None


def read_generation_defaults(name: str, revision: str | None, config: Any) -> GenerationDefaults:
    """Read and validate the sampling defaults and end tokens of the model `name`.

    They come from generation_config.json or, only if there is no such file, from `config`.
    """
    if has_file(name, _GENERATION_FILE, revision):
        file = _GENERATION_FILE
        values = read_json(name, file, revision)
    else:
        file = "config.json"
        generation_config: Any = transformers.GenerationConfig.from_model_config(config)
        values = generation_config.to_diff_dict()
    try:
        return GenerationDefaults.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = first_error["loc"][0]
        raise InputError(
            f"in its {file}, {key}: {first_error['msg']}", cause=LoadFault.BAD_CONFIG
        ) from None
