"""The settings tree. A value of None follows from the target and the data."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from asyncdflash.config.sources import (
    PREFIX,
    SAVED,
    Recipe,
    SavedBy,
    Sources,
    continued,
    read_arguments,
    read_list,
    read_roles,
)
from asyncdflash.errors import InputError


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise ValueError("should be cpu, cuda or cuda:N")
    return name


def _path(value: Any) -> Any:
    """Expand `~`, which no shell does in a recipe or after a comma."""
    if value == "":
        raise ValueError("should not be empty")
    return os.path.expanduser(value) if isinstance(value, str | Path) else value  # noqa: PTH111


def _printable(path: Path) -> Path:
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", str(path)):
        raise ValueError("should hold no control character, which would break the printed commands")
    return path


def _rate(rate: float) -> float:
    if rate > 1e36:  # The optimizers scale it, and then need it as an fp32 number.
        raise ValueError("should be a learning rate, such as 0.001")
    return rate


def _url(server: str) -> str:
    url = urlsplit(server)
    keys = "a key goes in generate.api_key, target.api_key or bench.api_key"
    if "@" in url.netloc:  # It would be written to settings.toml.
        raise ValueError(f"should hold no password; {keys}")
    if url.query or url.fragment:
        raise ValueError(f"should end before any ? or #; {keys}")
    with suppress(ValueError):  # From a port that is none.
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return server
    raise ValueError("should be a base URL, such as http://localhost:8000/v1")


def _key(key: SecretStr) -> SecretStr:
    # An HTTP client would refuse such a header, and quote it in its error.
    if key and not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("should be printable ASCII, with no space or line break")
    return key


SHORT_SAMPLE = 3072

T = TypeVar("T")
Several = Annotated[list[T], BeforeValidator(read_list)]
Location = Annotated[T, BeforeValidator(_path)]
Devices = Annotated[Several[Annotated[str, AfterValidator(_device)]], Field(min_length=1)]
Folder = Annotated[Location[Path], AfterValidator(_printable)]
Url = Annotated[str, AfterValidator(_url)]
Key = Annotated[SecretStr, AfterValidator(_key)]
Precision = Literal["auto", "fp32", "bf16", "fp8"]
Role = Literal["system", "user", "assistant", "tool"]
Drafting = Literal["greedy", "probabilistic"]
GraphMode = Literal["auto", "manual", "trees", "off", "eager"]


class _Section(BaseModel):
    # Each attribute's docstring is its line in --help.
    model_config = ConfigDict(
        extra="forbid",
        validate_assignment=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )


class TargetSettings(_Section):
    """The frozen model that the drafter will speed up."""

    model: Location[str]
    """A Hub id or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub. A run keeps to the commit that it began with."""
    adapter: Location[str] | None = None
    """A LoRA adapter on the target: a Hub id or a folder."""
    adapter_revision: str | None = None
    """The adapter's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    devices: Devices | None = None
    """One target executor for each of cpu, cuda or cuda:N. Default: a share of the GPUs."""
    split: PositiveInt = 1
    """So many consecutive devices hold one copy of the target, split by layers."""
    precision: Precision = "auto"
    """The precision of the target's weights. fp8 is bf16, with FP8 products in training."""
    server: Several[Url] = []
    """Base URLs of vLLM servers that give the taps, in place of a target that is loaded here."""
    api_key: Key | None = None
    """Those servers' key. Give it as a variable: other users can see a command line."""

    # The branch or tag that led to each commit; None is the default branch.
    _requested: dict[str | None, str | None] = PrivateAttr(default_factory=dict)

    @property
    def requested_revision(self) -> str | None:
        """`revision` as it was before `pinned` replaced it by a commit."""
        return self._requested.get(self.revision, self.revision)

    def pinned(self, commit: str, requested: str | None) -> Self:
        """Return a copy whose revision is the commit that `requested` led to."""
        copy = self.model_copy(update={"revision": commit})
        copy._requested = {commit: requested}
        return copy

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if self.server and self.adapter:
            raise ValueError(
                "target.adapter cannot be used with target.server: merge the adapter into the "
                "weights that the server loads"
            )
        if self.server and (self.devices or self.split > 1):
            name = "target.devices" if self.devices else "target.split"
            raise ValueError(
                f"{name} cannot be used with target.server, which loads no target here"
            )
        return self


class DrafterSettings(_Section):
    """The model that is trained."""

    model: Location[str] | None = None
    """An existing drafter, a Hub id or a folder: run starts from it, eval measures it."""
    devices: Devices | None = None
    """One drafter executor for each of cpu, cuda or cuda:N. Default: a share of the GPUs."""
    precision: Precision = "auto"
    """The precision of the drafter's arithmetic; its master weights are fp32."""
    variant: Literal["dflash", "dflash2", "lilicorr", "dspark"] | None = None
    """dflash, which can grow into dflash2, lilicorr or dspark. Default: dflash2, or the model's."""
    layers: PositiveInt | None = None
    """Its number of layers. Default: 5, or drafter.model's."""
    kv_heads: PositiveInt | None = None
    """Its key and value heads, which set the size of its KV cache. Default: by the target."""
    intermediate_size: PositiveInt | None = None
    """The width of its MLPs. Default: by the target."""
    block_size: Annotated[int, Field(ge=2)] | None = None
    """Slots in a block, the anchor included. Default: 16, or drafter.model's."""
    taps: Annotated[Several[NonNegativeInt], Field(min_length=1)] | None = None
    """The target's layers that it reads, ascending and counted from 0. Default: evenly spaced."""
    sliding_window: NonNegativeInt | None = None
    """How many tokens back it sees: at least a block, or 0 for all. Default: by the samples."""
    mask_token_id: NonNegativeInt | None = None
    """The token that fills a block's open slots. Default: an unused one of the target's."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.taps and self.taps != sorted(set(self.taps)):
            raise ValueError(f"drafter.taps should ascend, each layer once, not {self.taps}")
        block_size = self.block_size or (2 if self.model else 16)
        if self.sliding_window and self.sliding_window < block_size:
            raise ValueError(
                f"drafter.sliding_window ({self.sliding_window}) should be 0, or at least "
                f"drafter.block_size ({block_size})"
            )
        return self


class DataSettings(_Section):
    """What the drafter is trained on."""

    path: Several[Location[str]] = []
    """Files, folders, globs, or hub:org/name[:config[:split]]."""
    self_prompts: NonNegativeInt = 0
    """So many prompts that the target writes itself, with or without a path."""
    replies: Literal["auto", "regenerate", "keep"] = "auto"
    """Whether the target rewrites replies; auto keeps those of server logs and ready tokens."""
    limit: PositiveInt | None = None
    """Records to read. Default: all."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """Tokens in a row, at which a sample is cut. Default: by the samples, up to 16,384."""
    max_skipped: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The share of unusable records above which a run stops."""
    prompt_column: str | None = None
    """The column that holds the prompt, in a shape that is not recognised."""
    reply_column: str | None = None
    """The column that holds the reply, in a shape that is not recognised."""
    roles: Annotated[dict[str, Role], BeforeValidator(read_roles)] = {}
    """What unknown roles stand for, such as customer=user,agent=assistant."""
    chat_template: Location[Path] | None = None
    """A Jinja file to use in place of the target's chat template."""
    template_args: Annotated[dict[str, Any], BeforeValidator(read_arguments)] = {}
    """Arguments of the chat template, such as enable_thinking=false; values are read as JSON."""

    @property
    def longest_sample(self) -> int:
        """The number of tokens at which a sample is cut, unless many are longer."""
        return self.max_length or SHORT_SAMPLE


class GenerateSettings(_Section):
    """How the target writes the replies."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens in a reply. Default: 2,048 or, if that cuts many, what a sample holds."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. Default: as in the target's generation config."""
    server: Url | None = None
    """The base URL of an OpenAI-compatible server that writes the replies."""
    model: str | None = None
    """The target's name on that server."""
    concurrency: PositiveInt = 64
    """Requests that are open on that server at one time."""
    timeout: PositiveFloat = 600
    """Seconds that the server has for one reply, before the request is made again."""
    api_key: Key | None = None
    """That server's key. Give it as a variable: other users can see a command line."""


class TrainSettings(_Section):
    """The length and the recipe of training."""

    steps: PositiveInt | None = None
    """The length in updates, in place of train.epochs or train.minutes."""
    epochs: PositiveFloat | None = None
    """The length in passes over the data. Default: 3."""
    minutes: PositiveFloat | None = None
    """The length in minutes of training, to which the number of updates keeps being fitted."""
    batch_tokens: PositiveInt | None = None
    """Tokens in a step, over all devices, at least a row. Default: by the data."""
    anchors: PositiveInt | None = None
    """Blocks trained in a row. Default: one for five trained tokens."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of every random choice."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """adamw is the DFlash paper's."""
    tuned: bool = True
    """With muon: our start, momentum, weight decay and schedule, in place of the published ones."""
    loss: Literal["dpace", "decay"] = "dpace"
    """How a block's slots are weighted; decay is the DFlash paper's."""
    curriculum: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """The share of the steps, from the first, with half-size blocks. Default: 0.7, or none."""
    distill: bool | None = None
    """Learn the target's distribution in place of the replies' tokens. Default: if it samples."""
    exact_gradient: bool = False
    """Take the head's gradient from the whole vocabulary, and not from a sample of a large one."""
    lr: Annotated[PositiveFloat, AfterValidator(_rate)] | None = None
    """The peak learning rate. Default: by the optimizer and the target."""
    weight_decay: Annotated[float, Field(ge=0, le=10)] | None = None
    """Muon's. Default: from 0.1 to 1, the more the fewer steps an epoch has; 0 if not tuned."""
    checkpoint_minutes: NonNegativeFloat = 10
    """The time between checkpoints; 0 is every step."""

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        if self.weight_decay and self.optimizer != "muon":
            raise ValueError("train.weight_decay is Muon's, and train.optimizer is adamw")
        return self


class EvalSettings(_Section):
    """How the exported drafter is measured."""

    path: Several[Location[str]] = []
    """Held-out prompts, in any form of data.path. Default: split off the data."""
    limit: PositiveInt = 32
    """Prompts to decode."""
    max_new_tokens: Annotated[int, Field(ge=2)] = 256
    """The most tokens decoded for a prompt."""
    temperature: NonNegativeFloat = 0
    """0 is greedy."""
    drafting: Drafting | None = None
    """How the drafter picks when the target samples, in serving too. Default: by its variant."""
    every: PositiveInt | None = None
    """Steps between exports, each of which is measured. Default: 200 if live, or else none."""
    compare: Several[Location[str]] = []
    """More drafters, Hub ids or folders, to measure on the same prompts."""
    block_size: Annotated[int, Field(ge=2)] | None = None
    """Decode with a smaller block than the drafter's own."""


class ServeSettings(_Section):
    """The load that the serving commands are chosen for."""

    concurrency: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The server's usual number of concurrent requests. Default: one command for every load."""
    gguf: Location[Path] | None = None
    """Your GGUF file of the target, for llama.cpp's command. Default: target.gguf in its folder."""


class BenchSettings(_Section):
    """The servers that bench measures."""

    launch: Literal["vllm", "sglang", "llama.cpp"] | None = None
    """Start this runtime from the PATH, with and without drafters, in place of bench.server."""
    launch_args: str = ""
    """More flags for each server that bench.launch starts, such as "--max-model-len 8192"."""
    draft_tokens: Several[PositiveInt] = []
    """The fixed numbers of draft tokens that bench.launch tries. Default: three, by the report."""
    start_timeout: PositiveFloat = 1800
    """Seconds that a server has to start, with bench.launch."""
    server: Url | None = None
    """The base URL of an OpenAI-compatible server that has the drafter."""
    baseline: Url | None = None
    """That of a second one, with the same target and no drafter."""
    concurrency: Annotated[Several[Annotated[int, Field(ge=1, le=1000)]], Field(min_length=1)] = [
        1,
        4,
        16,
        64,
    ]
    """The numbers of requests that are open at one time. Default: 1,4,16,64."""
    seconds: NonNegativeFloat = 10
    """The least time that each server is measured for at each concurrency."""
    model: str | None = None
    """The target's name on those servers. Default: the one that each lists."""
    timeout: PositiveFloat = 600
    """Seconds that a server has for one reply."""
    api_key: Key | None = None
    """Their key. Give it as a variable: other users can see a command line."""


class PlanSettings(_Section):
    """What check estimates for."""

    gpu: str | None = None
    """The card, such as h100, or h100:8 for eight. Default: those here."""
    reply_tokens: PositiveInt | None = None
    """A reply's mean length. Default: that of the replies written so far, or else a guess."""


class LiveSettings(_Section):
    """Training on a stream of samples, in a service that embeds the coordinator."""

    buffer: PositiveInt = 4096
    """The most samples that are kept in memory for training."""
    max_reuse: PositiveInt = 4
    """The most times that one sample is trained on."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of conversations that is kept from training, for evaluation."""
    record: bool = False
    """Append the trained samples' tokens to samples.jsonl in the run's folder."""


class ReportSettings(_Section):
    """Where the metrics go, beside the run's folder."""

    to: Several[Literal["tensorboard", "wandb"]] = []
    """Any of tensorboard and wandb; each needs the extra of its name."""
    examples: bool = False
    """Quote prompts and replies in report.html. They may be your users' text."""


class RuntimeSettings(_Section):
    """How the work is run."""

    graphs: GraphMode = "auto"
    """manual: our own CUDA graphs; trees: PyTorch's; off: compiled only; eager: not compiled."""
    stall_minutes: PositiveFloat = 15
    """A piece of a step or of decoding that takes longer ends the run, with all stacks."""


class Settings(BaseSettings):
    """Every setting: arguments beat ASYNCDFLASH_* variables, which beat the TOML file `recipe`.

    Raises InputError, which names the setting and where its value came from.
    """

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        enable_decoding=False,  # Lists are comma-separated, not JSON.
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    output: Folder = Path("runs")
    """The run's folder. Default: runs/ and the target's name."""
    continue_from: Folder | None = None
    """A finished or stopped run that this one carries on. Its settings are the defaults."""
    target: TargetSettings
    drafter: DrafterSettings = DrafterSettings()
    data: DataSettings = DataSettings()
    generate: GenerateSettings = GenerateSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    serve: ServeSettings = ServeSettings()
    bench: BenchSettings = BenchSettings()
    plan: PlanSettings = PlanSettings()
    live: LiveSettings = LiveSettings()
    report: ReportSettings = ReportSettings()
    runtime: RuntimeSettings = RuntimeSettings()

    def __init__(self, *, recipe: Recipe | None = None, **values: Any) -> None:
        sources = Sources(type(self), values, recipe)
        try:
            super().__init__(**sources.merged())
        except ValidationError as error:
            raise sources.explain(error) from None

    @classmethod
    def of_run(cls, output: str | Path, **values: Any) -> Self:
        """Those that the run in this folder saved, from any directory, with `values` over them."""
        if not ((run := Path(output).expanduser()) / SAVED).is_file():
            raise InputError(f"{output} is not a run's folder: it has no {SAVED}", setting="output")
        return cls(recipe=SavedBy(run), output=output, **values)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_others: PydanticBaseSettingsSource,
        **_named: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)  # `Sources` has merged the others into it.

    @model_validator(mode="after")
    def _complete(self) -> Self:
        batch_tokens, max_length = self.train.batch_tokens, self.data.max_length
        if batch_tokens and max_length and batch_tokens < max_length:
            raise ValueError(
                f"train.batch_tokens ({batch_tokens}) should be at least "
                f"data.max_length ({max_length}): a step holds whole rows"
            )
        if "output" not in self.model_fields_set:
            # Not resolved, as a link's own name is the one that the user knows.
            name = Path(os.path.abspath(self.target.model)).name  # noqa: PTH100
            self.output /= "".join(x if x.isprintable() else "_" for x in name)
            self.output = continued(self.continue_from) if self.continue_from else self.output
            self.model_fields_set.discard("output")  # So eval knows that it was not asked for.
        return self

    def to_toml(self) -> str:
        """These settings as a recipe, without the keys, the devices and the values of None."""
        private = {"target": {"devices", "split", "api_key"}, "drafter": {"devices"}}
        private |= {"generate": {"api_key"}, "bench": {"api_key"}}
        tree = self.model_dump(mode="json", exclude=private, exclude_none=True)
        # As in a flag, because TOML has no null.
        tree["data"]["template_args"] = ",".join(
            f"{name}={json.dumps(value)}" for name, value in tree["data"]["template_args"].items()
        )
        return tomli_w.dumps(tree)


def read_devices(text: str | None) -> list[str] | None:
    """The devices of a comma-separated list that is no setting, as `doctor` takes one."""
    try:
        return None if text is None else [_device(name) for name in read_list(text)]
    except ValueError as error:
        raise InputError(f"each of --devices {error}; got {text!r}") from None
