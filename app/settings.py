"""Each field is a flag and a variable: `max_queue` is `--max-queue` and `HORNBEAM_MAX_QUEUE`."""

from dataclasses import fields
from ipaddress import ip_address
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FilePath, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ..engine.errors import LoadError, quote
from ..engine.options import Options
from ..engine.tables.files import read_lines

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _split_keys(value: object) -> object:
    """Splits at commas, keeping empty keys: an empty variable must fail, not turn off the check."""
    return [key.strip() for key in value.split(",")] if isinstance(value, str) else value


def is_local(host: str) -> bool:
    """Whether an address or a name can only mean this machine."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def _check_pairs(pairs: list[str]) -> list[str]:
    names = set()
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not name or not value:
            raise ValueError(f"{quote(pair)} is not of the form NAME=VALUE")
        if name in names:
            raise ValueError(f"the name {quote(name)} is given twice")
        names.add(name)
    return pairs


# A repeatable flag; its variable separates the values with commas.
Repeated = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
Pairs = Annotated[Repeated, AfterValidator(_check_pairs)]
Key = Annotated[SecretStr, Field(min_length=1)]
Keys = Annotated[list[Key], NoDecode, BeforeValidator(_split_keys)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class EngineSettings(BaseSettings):
    """What every command needs to load a model."""

    model_config = SettingsConfigDict(env_prefix="HORNBEAM_", use_attribute_docstrings=True)

    model: str = DEFAULT_MODEL
    """A Hub name, a local folder or a recommender folder."""
    adapter: Annotated[str, Field(min_length=1)] | None = Options.adapter
    """A LoRA adapter to merge into the model, as a Hub name or a local folder."""
    device: str = Options.device
    """cpu, cuda or cuda:N; auto is CUDA if present."""
    threads: int | None = Options.threads
    """Threads for the model and the search; by default, one for each core that it can use."""
    dtype: Literal["auto", "bfloat16", "float16", "float32", "float64"] = Options.dtype
    """auto never rounds the weights: float32 on a CPU, and the checkpoint's type on a GPU."""
    quantize: Literal["int8"] | None = Options.quantize
    """Quantize the weights as they load."""
    max_context: int | None = Options.max_context
    """Tokens in a sequence. It may exceed the checkpoint's own where positions are relative."""
    cache_tokens: int | None = Options.cache_tokens
    """Size of the key/value cache; by default, from free memory."""
    max_batch_tokens: int | None = Options.max_batch_tokens
    """Tokens in one forward pass; by default 2,048 on a CPU and 8,192 on a GPU."""
    max_beam_width: int = Options.max_beam_width
    """The widest beam that a request may ask for."""
    max_catalog_bytes: int = Options.max_catalog_bytes
    """Memory for all named catalogs together."""
    max_logits_bytes: int = Options.max_logits_bytes
    """Memory for the logits of one forward pass."""
    plugin: Pairs = Field(default=[])
    """A logits processor, as NAME=module:attr or NAME=file.py:attr."""
    catalog: Pairs = Field(default=[])
    """A catalog, as NAME=FILE (.txt, .json, .jsonl, .csv, .tsv, .parquet or .npy)."""
    attributes: Pairs = Field(default=[])
    """Attributes to join to a catalog by id, as NAME=FILE (a table, .json or .jsonl)."""
    catalog_dir: Annotated[str, Field(min_length=1)] | None = None
    """A folder that keeps uploaded and patched catalogs across restarts."""
    catalog_dir_read_only: bool = Options.catalog_dir_read_only
    """Follow a --catalog-dir that another server writes."""
    reload_at_start: bool = Options.reload_at_start
    """Carry the patches in --catalog-dir over to a new model or new files, as a reload does."""
    skip_unspellable: bool = False
    """Load a catalog file without the entries that the vocabulary cannot spell."""
    chat_template: FilePath | None = None
    """A Jinja file to use in place of the model's chat template."""
    speculate: Literal["lookup", "lookahead", "draft"] | None = Options.speculate
    """Where drafts come from. Only requests with beam_width 1 and n 1 use them."""
    draft_model: str | None = Options.draft_model
    """The smaller model of --speculate draft."""
    draft_tokens: int | None = Options.draft_tokens
    """The longest draft; 0 turns every kind of draft off."""
    enable_generation_config: bool = Options.enable_generation_config
    """Give free text the checkpoint's search settings, where a request has none."""
    enable_beam_search_kernel: bool = Options.enable_beam_search_kernel
    """Fused candidate selection, or the plain torch reference."""
    enable_model_kernels: bool = Options.enable_model_kernels
    """Fused layers and prepacked weights, or transformers' own modules."""
    enable_cuda_graphs: bool = Options.enable_cuda_graphs
    """Replay decoding steps from captured CUDA graphs."""
    enable_prefix_cache: bool = Options.enable_prefix_cache
    """Reuse the keys and values of earlier prompts."""

    def options(self) -> Options:
        values: dict[str, Any] = self.model_dump(include={field.name for field in fields(Options)})
        values["plugins"] = dict(pair.split("=", 1) for pair in self.plugin)
        if self.chat_template:
            values["chat_template"] = "".join(read_lines(self.chat_template))
            if not values["chat_template"].strip():
                raise LoadError(f"The chat template {self.chat_template} is empty.")
        return Options(**values)


class Settings(EngineSettings):
    """What a server needs besides."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    served_model_name: Repeated = Field(default=[])
    """What clients call the model; by default, MODEL. Responses carry the first."""
    api_key: Keys = Field(default=[])
    """A bearer token for all but /health, /ready and static pages. Each has its own cache."""
    admin_key: Key | None = None
    """The bearer token for changing catalogs, and for /reload."""
    allow_anonymous: bool = False
    """Serve without a key on an address that is not loopback, or under a Host that is not local."""
    allow_origin: Repeated = Field(default=[])
    """A web origin whose pages may call the server."""
    max_queue: int = 1024
    """Waiting requests, beyond which new ones get 429."""
    max_body_bytes: int = Field(default=8 << 20, gt=0)
    """The largest request body."""
    max_upload_bytes: int = Field(default=64 << 20, gt=0)
    """The largest body of a catalog upload."""
    stream_interval: float = Field(default=0.05, ge=0, allow_inf_nan=False)
    """Seconds between a stream's updates, up to ten times that under load; 0 is every step."""
    request_timeout: Seconds | None = None
    """Seconds after which a request gets 504."""
    step_timeout: Seconds = 300
    """Seconds after which one step counts as hung and /health fails."""
    drain_timeout: Seconds = 25
    """Seconds that open requests get to finish after SIGTERM."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """debug adds the requests to /health, /ready and /metrics."""

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [self.model]

    def require_key_if_public(self, place: str) -> None:
        if not (is_local(self.host) or self.api_key or self.allow_anonymous):
            raise LoadError(
                f"Without a key, the server would answer everyone who can reach {place}. Set "
                "HORNBEAM_API_KEY or --api-key, or say that you want this with --allow-anonymous."
            )
