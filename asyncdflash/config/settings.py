"""The schema of the settings. Each attribute's docstring is its text in `--help`.

A default of None usually means that the value is derived from the target and the data.
"""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from asyncdflash.config import sources
from asyncdflash.config.causes import BadSettings
from asyncdflash.config.names import VARIABLE_PREFIX
from asyncdflash.config.parsing import parse_keyword_arguments, parse_roles
from asyncdflash.config.saved import default_continuation_output, not_a_run_error
from asyncdflash.config.value_types import (
    ApiKey,
    BaseUrl,
    CommaList,
    Concurrencies,
    Concurrency,
    Devices,
    Folder,
    Host,
    LearningRate,
    Location,
)
from asyncdflash.errors import InputError
from asyncdflash.storage.run_dir import RunDir

# The default of `data.max_length`, in tokens. A run raises it if it would cut many samples.
DEFAULT_MAX_SAMPLE_TOKENS = 3072
# Up to this many tokens, `data.max_length` is also the length of a training row.
MAX_PACKED_ROW_TOKENS = 16384
_MIN_BLOCK_SIZE = 2
_DEFAULT_BLOCK_SIZE = 16
# Left out of a saved recipe: secrets, and the device layout, which a resumed run may change.
_NOT_SAVED = {
    "target": {"devices", "split", "api_key"},
    "drafter": {"devices"},
    "generate": {"api_key"},
    "bench": {"api_key"},
}

BlockSize = Annotated[int, Field(ge=_MIN_BLOCK_SIZE)]
Precision = Literal["auto", "fp32", "bf16", "fp8"]
ChatRole = Literal["system", "user", "assistant", "tool"]
Drafting = Literal["greedy", "probabilistic"]
GraphMode = Literal["auto", "manual", "trees", "off", "eager"]


class _Section(BaseModel):
    """A group of settings, such as `train`. A subclass's docstring is its text in `--help`."""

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
    """The model to speed up: a Hub id or a folder."""
    revision: str | None = None
    """The target's branch, tag or commit on the Hub. A run stays on the commit it began with."""
    adapter: Location[str] | None = None
    """A LoRA adapter to apply to the target: a Hub id or a folder."""
    adapter_revision: str | None = None
    """The adapter's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    devices: Devices | None = None
    """The devices that run the target: cpu, cuda or cuda:N. Default: some of the GPUs."""
    split: PositiveInt = 1
    """Split each copy of the target by layers over this many consecutive devices."""
    precision: Precision = "auto"
    """The target's precision. fp8 keeps bf16 weights, and uses FP8 matmuls during training.
    auto is fp8 where that is faster and fits, and otherwise bf16 where that is native."""
    server: CommaList[BaseUrl] = []
    """Base URLs of vLLM servers that compute the hidden states, in place of a local target."""
    api_key: ApiKey | None = None
    """The API key of target.server. Set it as a variable: other users can see a command line."""
    watch: Folder | None = None
    """A folder in which new versions of the target appear. A live run or the proxy takes each."""

    # For a pinned commit, the branch or tag that the user gave. None is the default branch.
    _requested_by_commit: dict[str | None, str | None] = PrivateAttr(default_factory=dict)

    @property
    def requested_revision(self) -> str | None:
        """The revision that the user gave, before `pinned` replaced it with a commit."""
        return self._requested_by_commit.get(self.revision, self.revision)

    def pinned(self, commit: str, requested: str | None) -> Self:
        """Return a copy whose revision is `commit`, the resolved form of the revision `requested`.

        `requested` is the user's branch or tag, or None for the default branch.
        """
        copy = self.model_copy(update={"revision": commit})
        copy._requested_by_commit = {commit: requested}
        return copy

    @model_validator(mode="after")
    def _refuse_local_options_with_server(self) -> Self:
        """Refuse the settings of a locally loaded target when a server runs the target."""
        if self.server and self.adapter:
            raise InputError(
                "cannot be used with target.server; merge the adapter into the weights that the "
                "server loads",
                setting="target.adapter",
                cause=BadSettings.CONFLICT,
            )
        if self.server and self.watch:
            raise InputError(
                "cannot be used with target.server; only a target that is loaded here can change",
                setting="target.watch",
                cause=BadSettings.CONFLICT,
            )
        if self.server and (self.devices or self.split > 1):
            raise InputError(
                "cannot be used with target.server, which loads no target here; remove one of them",
                setting="target.devices" if self.devices else "target.split",
                cause=BadSettings.CONFLICT,
            )
        return self


class DrafterSettings(_Section):
    """The draft model that is trained."""

    model: Location[str] | None = None
    """An existing drafter, as a Hub id or a folder. run starts from it, and eval measures it."""
    devices: Devices | None = None
    """The devices that train the drafter: cpu, cuda or cuda:N. Default: some of the GPUs."""
    precision: Precision = "auto"
    """The precision that the drafter computes in. Its master weights are always fp32."""
    variant: Literal["dflash", "dflash2", "lilicorr", "dspark"] | None = None
    """The architecture. An existing dflash drafter can be extended into any of the others.
    Default: dflash2, or that of drafter.model."""
    layers: PositiveInt | None = None
    """The number of decoder layers. Default: 3, or that of drafter.model."""
    kv_heads: PositiveInt | None = None
    """The number of KV heads, which sets the KV cache's size. Default: derived from the target."""
    intermediate_size: PositiveInt | None = None
    """The intermediate size of the MLPs. Default: derived from the target."""
    block_size: BlockSize | None = None
    """Tokens in a block: one known token (the anchor), then the draft tokens.
    Default: 16, or that of drafter.model."""
    taps: Annotated[CommaList[NonNegativeInt], Field(min_length=1)] | None = None
    """The target's layers whose hidden states the drafter reads, ascending and counted from 0.
    Default: evenly spaced."""
    sliding_window: NonNegativeInt | None = None
    """How many tokens of context the drafter attends to: at least a block, or 0 for all.
    Default: derived from the samples' lengths."""
    mask_token_id: NonNegativeInt | None = None
    """The placeholder token for the positions to draft. Default: one that the target never uses."""

    @model_validator(mode="after")
    def _check_taps_and_window(self) -> Self:
        """Refuse tapped layers that do not ascend, and a sliding window shorter than a block."""
        if self.taps and self.taps != sorted(set(self.taps)):
            raise InputError(
                f"should ascend and name each layer once; got {self.taps}",
                setting="drafter.taps",
                cause=BadSettings.INVALID_VALUE,
            )
        # An existing drafter's block size is not known until its config is read.
        block_size = self.block_size or (_MIN_BLOCK_SIZE if self.model else _DEFAULT_BLOCK_SIZE)
        if self.sliding_window and self.sliding_window < block_size:
            raise InputError(
                f"should be 0, or at least drafter.block_size ({block_size}); "
                f"got {self.sliding_window}",
                setting="drafter.sliding_window",
                cause=BadSettings.CONFLICT,
            )
        return self


class DataSettings(_Section):
    """The data that the drafter is trained on."""

    path: CommaList[Location[str]] = []
    """Prompts, chats or server logs: files, folders, globs, or hub:org/name[:config[:split]]."""
    self_prompts: NonNegativeInt = 0
    """Have the target write this many prompts itself, with or without data.path."""
    replies: Literal["auto", "regenerate", "keep"] = "auto"
    """Whether the target writes new replies in place of the data's. auto keeps the replies of
    server logs and of tokenised records, and regenerates the rest."""
    served_model: str | None = None
    """Of a log, use only the requests to this model name. Default: use all, and if there are
    several names, keep only the replies of one that is named like the target."""
    limit: PositiveInt | None = None
    """The most records to read. Default: all."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens of a conversation; a longer one is cut. Up to 16,384, it is also the length
    of a training row. Default: the target's context length, but a few outliers are cut."""
    max_skipped: Annotated[float, Field(ge=0, le=1)] = 0.05
    """Stop if more than this fraction of the records is unusable."""
    prompt_column: str | None = None
    """The column with the prompt, for data whose format is not recognised."""
    reply_column: str | None = None
    """The column with the reply, for data whose format is not recognised."""
    roles: Annotated[dict[str, ChatRole], BeforeValidator(parse_roles)] = {}
    """The chat role of each unknown speaker, such as customer=user,agent=assistant."""
    chat_template: Location[Path] | None = None
    """A Jinja file to use in place of the target's chat template."""
    template_args: Annotated[dict[str, Any], BeforeValidator(parse_keyword_arguments)] = {}
    """Arguments of the chat template, such as enable_thinking=false. Values are read as JSON."""
    images: bool = True
    """Whether to train on images, if the target takes them. If not, their records are skipped."""
    image_folder: Location[Path] | None = None
    """A further folder from which images' paths may start. Default: only their data file's."""
    image_hosts: CommaList[Host] = []
    """The hosts from which the images of data files may be fetched. Default: none."""
    image_args: Annotated[dict[str, Any], BeforeValidator(parse_keyword_arguments)] = {}
    """Arguments of the target's image processor, as vLLM's --mm-processor-kwargs has them."""

    @property
    def row_length(self) -> int | None:
        """The tokens in a training row, if `max_length` fixes them."""
        return self.max_length if (self.max_length or 0) <= MAX_PACKED_ROW_TOKENS else None

    @property
    def max_sample_tokens(self) -> int:
        """The most tokens in a row, unless long samples lengthen it."""
        return self.row_length or DEFAULT_MAX_SAMPLE_TOKENS


class GenerateSettings(_Section):
    """How the target writes the replies that the drafter is trained on."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens in a reply. Default: 2,048, or more if that would cut many replies."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature; 0 is greedy. Default: that of the target's generation config."""
    server: BaseUrl | None = None
    """The base URL of an OpenAI-compatible server that writes the replies."""
    model: str | None = None
    """The target's name on generate.server. Default: target.model."""
    concurrency: PositiveInt = 64
    """The number of concurrent requests to generate.server."""
    timeout: PositiveFloat = 600
    """Seconds to wait for a reply from generate.server before retrying."""
    api_key: ApiKey | None = None
    """The API key of generate.server. Set it as a variable: other users can see a command line."""


class TrainSettings(_Section):
    """The length and the hyperparameters of training."""

    steps: PositiveInt | None = None
    """Train for this many optimizer steps, in place of train.epochs."""
    epochs: PositiveFloat | None = None
    """Train for this many passes over the data. Default: 3."""
    minutes: PositiveFloat | None = None
    """Train for this many minutes, in place of train.epochs. The schedule follows the clock."""
    batch_tokens: PositiveInt | None = None
    """Tokens in a step, over all devices; at least one row. Default: derived from the data."""
    anchors: PositiveInt | None = None
    """The number of blocks that are trained in each row. Default: one per five trained tokens."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The seed of every random choice."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """The optimizer. The DFlash paper uses adamw."""
    tuned: bool = True
    """With muon, use asyncdflash's initialisation, momentum, weight decay and schedule in place
    of the published ones."""
    loss: Literal["dpace", "decay"] = "dpace"
    """How the loss weights a block's positions: by D-PACE, or by the DFlash paper's decay."""
    curriculum: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """Train on half-size blocks for this first fraction of the steps.
    Default: 0.8 for most new drafters, and otherwise 0."""
    distill: bool | None = None
    """Learn the target's distribution, and not the replies' tokens.
    Default: true if the target samples."""
    exact_gradient: bool = False
    """Backpropagate through the whole LM head, and not through a sample of a large vocabulary."""
    lr: LearningRate | None = None
    """The peak learning rate. Default: derived from the optimizer, the target and the steps."""
    weight_decay: Annotated[float, Field(ge=0, le=10)] | None = None
    """Muon's weight decay. Default: from 0.1 to 1, higher for short epochs; 0 if not tuned."""
    checkpoint_minutes: NonNegativeFloat = 10
    """Minutes between checkpoints; 0 saves after every step."""

    @model_validator(mode="after")
    def _refuse_weight_decay_without_muon(self) -> Self:
        if self.weight_decay and self.optimizer != "muon":
            raise InputError(
                "applies only to Muon, and train.optimizer is adamw; remove one of them",
                setting="train.weight_decay",
                cause=BadSettings.CONFLICT,
            )
        return self


class EvalSettings(_Section):
    """How the exported drafter is measured."""

    path: CommaList[Location[str]] = []
    """Held-out prompts, in any form that data.path takes. Default: split off from the data."""
    limit: PositiveInt = 32
    """The number of conversations to decode. Longer ones give four turns each on average."""
    max_new_tokens: Annotated[int, Field(ge=2)] = 256
    """The most tokens to decode for a prompt."""
    temperature: NonNegativeFloat = 0
    """The target's sampling temperature; 0 is greedy."""
    drafting: Drafting | None = None
    """How the drafter picks its tokens when the target samples, also in the serving commands.
    Default: greedy for dflash, and otherwise probabilistic."""
    every: PositiveInt | None = None
    """Export and measure a drafter every this many steps. Default: never; 200 in a live run."""
    compare: CommaList[Location[str]] = []
    """Other drafters to measure on the same prompts: Hub ids or folders."""
    block_size: BlockSize | None = None
    """Decode with a smaller block than the drafter was trained with."""


class ServeSettings(_Section):
    """What the printed serving commands are chosen for, and the server that push updates."""

    concurrency: Concurrency | None = None
    """Your server's usual number of concurrent requests, which the serving commands are chosen
    for. Default: one command for every load."""
    gguf: Location[Path] | None = None
    """The target as a GGUF file, for llama.cpp's command. Default: target.gguf in its folder."""
    push: bool = False
    """Print vLLM's command for a server that accepts asyncdflash push, on loopback."""
    url: BaseUrl | None = None
    """The base URL of the running vLLM whose drafter push replaces."""


class ProxySettings(_Section):
    """The proxy, which trains a drafter on the traffic that it carries."""

    upstream: BaseUrl | None = None
    """The base URL of the server to forward requests to."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8080
    """The port to listen on."""
    push: bool = False
    """Push each improved drafter into the server, and roll back one that it accepts less of."""
    trial_drafts: PositiveInt = 20_000
    """How many of the server's drafts a pushed drafter is judged by."""
    max_body_mib: PositiveFloat = 32
    """Refuse a request whose body is larger than this many MiB."""
    gpu_memory_gib: PositiveFloat | None = None
    """The most memory that training may allocate on each GPU. Default: what is free, less 2 GiB."""


class BenchSettings(_Section):
    """The servers that bench measures."""

    launch: Literal["vllm", "sglang", "llama.cpp"] | None = None
    """Start and stop this runtime from the PATH, with and without the drafter."""
    launch_args: str = ""
    """Extra flags for each launched server, in quotes: "--max-model-len 8192"."""
    draft_tokens: CommaList[PositiveInt] = []
    """Numbers of draft tokens to launch a server with. Default: three, chosen from the report."""
    start_timeout: PositiveFloat = 1800
    """Seconds to wait for a launched server to start."""
    server: BaseUrl | None = None
    """The base URL of a running OpenAI-compatible server with the drafter."""
    baseline: BaseUrl | None = None
    """The base URL of a running server with the same target and no drafter."""
    concurrency: Concurrencies = [1, 4, 16, 64]
    """The numbers of concurrent requests to measure at. Default: 1,4,16,64."""
    seconds: NonNegativeFloat = 10
    """Measure each server for at least this long at each concurrency."""
    model: str | None = None
    """The target's name on the servers. Default: the name that each server lists."""
    timeout: PositiveFloat = 600
    """Seconds to wait for one reply."""
    api_key: ApiKey | None = None
    """The servers' API key. Set it as a variable: other users can see a command line."""


class PlanSettings(_Section):
    """What check's estimates assume."""

    gpu: str | None = None
    """The GPUs to estimate for, such as h100, or h100:8 for eight. Default: this machine's."""
    reply_tokens: PositiveInt | None = None
    """The mean tokens in a reply. Default: measured on the replies so far, or else a guess."""


class LiveSettings(_Section):
    """Training on a stream of samples, in a service that embeds the coordinator."""

    buffer: PositiveInt = 4096
    """The most samples to keep in memory for training. One longer than a row counts as several."""
    max_reuse: PositiveInt = 4
    """The most times that one sample is trained on."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The fraction of conversations to hold out for evaluation."""
    record: bool = False
    """Append the trained samples' tokens to samples.jsonl in the run's folder."""


class ReportSettings(_Section):
    """What the report holds, and which trackers get the metrics."""

    to: CommaList[Literal["tensorboard", "wandb"]] = []
    """Also send the metrics to tensorboard, wandb or both. Each needs the pip extra of its name."""
    examples: bool = False
    """Quote prompts and replies in report.html. They may be your users' text."""


class RuntimeSettings(_Section):
    """Compilation, CUDA graphs, and the watchdog."""

    graphs: GraphMode = "auto"
    """manual: compile, and capture CUDA graphs. trees: use PyTorch's CUDAGraph Trees. off: only
    compile. eager: do not compile. auto is manual on a GPU, and eager on a CPU."""
    stall_minutes: PositiveFloat = 15
    """End the run, with every thread's stack, if one piece of work takes longer than this."""


class Settings(BaseSettings):
    """All the settings of a job.

    Arguments override ASYNCDFLASH_* environment variables, which override `recipe`: a TOML file,
    or the name of an installed recipe. An argument is a section, as in `train={"lr": 1e-3}`, or a
    dotted name. A bad value raises an InputError that names the setting and the value's origin.
    """

    model_config = SettingsConfigDict(
        env_prefix=VARIABLE_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        enable_decoding=False,  # Lists are comma-separated, not JSON.
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    output: Folder = Path("runs")
    """The run's folder. Default: runs/ and the target's name."""
    continue_from: Folder | None = None
    """The folder of a finished or stopped run to train further. Its settings are the defaults."""
    target: TargetSettings
    drafter: DrafterSettings = DrafterSettings()
    data: DataSettings = DataSettings()
    generate: GenerateSettings = GenerateSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    serve: ServeSettings = ServeSettings()
    proxy: ProxySettings = ProxySettings()
    bench: BenchSettings = BenchSettings()
    plan: PlanSettings = PlanSettings()
    live: LiveSettings = LiveSettings()
    report: ReportSettings = ReportSettings()
    runtime: RuntimeSettings = RuntimeSettings()

    def __init__(self, *, recipe: sources.Recipe | None = None, **values: Any) -> None:
        """Merge `values` over the environment and the recipe, and validate the result."""
        given = sources.gather(type(self), values, recipe)
        tree = sources.as_tree(given)
        if "model" not in tree.get("target", {}):
            raise InputError(
                "is not set; give --target a Hub id or a folder",
                setting="target.model",
                cause=BadSettings.MISSING,
            )
        try:
            super().__init__(**tree)
        except ValidationError as error:
            raise sources.as_input_error(error, given) from None

    @classmethod
    def of_run(cls, output: str | Path, **values: Any) -> Self:
        """Load the settings that the run in the folder `output` saved, overridden by `values`.

        The saved relative paths keep their meaning, whatever the current directory is.
        """
        folder = Path(output).expanduser()
        if not RunDir(folder).settings.is_file():
            raise not_a_run_error(Path(output), setting="output")
        return cls(recipe=sources.SavedRun(folder), output=output, **values)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_other_sources: PydanticBaseSettingsSource,
        **_named_sources: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Make pydantic-settings read only the arguments, into which `__init__` merged the rest."""
        return (init_settings,)

    @model_validator(mode="after")
    def _check_step_holds_a_row(self) -> Self:
        """Refuse a step with fewer tokens than one packed row."""
        batch_tokens = self.train.batch_tokens
        row_length = self.data.row_length
        if batch_tokens and row_length and batch_tokens < row_length:
            raise InputError(
                f"should be at least data.max_length ({row_length}), since a step holds whole "
                f"rows; got {batch_tokens}",
                setting="train.batch_tokens",
                cause=BadSettings.CONFLICT,
            )
        return self

    @model_validator(mode="after")
    def _derive_default_output(self) -> Self:
        """Name the run's folder after the run that it continues, or else after the target."""
        if "output" in self.model_fields_set:
            return self
        if self.continue_from:
            self.output = default_continuation_output(self.continue_from)
        else:
            # Links stay unresolved, because a link's own name is the one that the user knows.
            target_name = Path(os.path.abspath(self.target.model)).name  # noqa: PTH100
            self.output /= "".join(char if char.isprintable() else "_" for char in target_name)
        # `eval` writes a report only if the user gave `output`, so it must still count as unset.
        self.model_fields_set.discard("output")
        return self

    def to_toml(self) -> str:
        """Return these settings as a recipe, without API keys, devices, and values of None."""
        tree = self.model_dump(mode="json", exclude=_NOT_SAVED, exclude_none=True)
        # A template argument may be null, which TOML lacks, so they are written as in a flag.
        arguments = tree["data"]["template_args"]
        pairs = [f"{name}={json.dumps(value)}" for name, value in arguments.items()]
        fits_pairs = all(name.isidentifier() and name.isascii() for name in arguments)
        tree["data"]["template_args"] = ",".join(pairs) if fits_pairs else json.dumps(arguments)
        return tomli_w.dumps(tree)
