"""A target's generation config: its sampling parameters and its end tokens."""

from typing import Annotated, Any

import transformers
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from asyncdflash.target.hub import has_file, read_json

_FILE = "generation_config.json"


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


def read_generation(name: str, revision: str | None, config: Any) -> GenerationDefaults:
    """From generation_config.json or, only if the model has no such file, from its `config`."""
    if has_file(name, _FILE, revision):
        file, stored = _FILE, read_json(name, _FILE, revision)
    else:
        derived: Any = transformers.GenerationConfig.from_model_config(config)
        file, stored = "config.json", derived.to_diff_dict()
    try:
        return GenerationDefaults.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"in its {file}, {first['loc'][0]}: {first['msg']}") from None
