"""The settings tree. A value of None follows from the target and the data."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, SecretStr
from pydantic_settings import BaseSettings

Precision = Literal["auto", "fp32", "bf16"]
GraphMode = Literal["auto", "manual", "trees", "off", "eager"]


class TargetSettings(BaseModel):
    model: str
    revision: str | None = None
    adapter: str | None = None
    trust_remote_code: bool = False
    devices: list[str] | None = None
    precision: Precision = "auto"


class DrafterSettings(BaseModel):
    model: str | None = None
    devices: list[str] | None = None
    precision: Precision = "auto"
    layers: int | None = None  # 5, or drafter.model's
    block_size: int | None = None  # 16, or drafter.model's
    taps: list[int] | None = None
    sliding_window: int | None = None
    mask_token_id: int | None = None


class DataSettings(BaseModel):
    path: list[str] = []
    self_prompts: int = 0
    replies: Literal["auto", "regenerate", "keep"] = "auto"
    limit: int | None = None
    max_length: int | None = None
    max_skipped: float = 0.05
    prompt_column: str | None = None
    reply_column: str | None = None
    chat_template: Path | None = None
    template_args: dict[str, Any] = {}

    @property
    def longest_sample(self) -> int:
        """The number of tokens at which a sample is cut."""
        return self.max_length or 3072


class GenerateSettings(BaseModel):
    max_new_tokens: int = 2048
    temperature: float | None = None  # the target's generation config
    server: str | None = None
    model: str | None = None
    concurrency: int = 64
    api_key: SecretStr | None = None


class TrainSettings(BaseModel):
    steps: int | None = None
    epochs: float | None = None  # 3 when neither is given
    batch_tokens: int | None = None
    anchors: int | None = None
    seed: int = 0
    optimizer: Literal["muon", "adamw"] = "muon"
    loss: Literal["dpace", "decay"] = "dpace"
    lr: float | None = None
    checkpoint_minutes: float = 10


class EvalSettings(BaseModel):
    path: list[str] = []
    limit: int = 32
    max_new_tokens: int = 256
    temperature: float = 0


class RuntimeSettings(BaseModel):
    graphs: GraphMode = "auto"


class Settings(BaseSettings):
    output: Path = Path("runs")
    target: TargetSettings
    drafter: DrafterSettings = DrafterSettings()
    data: DataSettings = DataSettings()
    generate: GenerateSettings = GenerateSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    runtime: RuntimeSettings = RuntimeSettings()
