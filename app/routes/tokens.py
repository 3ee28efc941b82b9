"""The tokenizer, in vLLM's shapes."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from ...engine.errors import InvalidRequest
from ...engine.frontend.lanes import HEAVY_READING, LIGHT_INPUT, by_size
from ..service import Service
from ..wire.body import Body, Json
from ..wire.messages import ChatFields
from ..wire.search import TokenIds
from ..wire.tools import Tools
from .transport import CurrentService, JsonRoute

if TYPE_CHECKING:
    from ...engine.engine import Engine

T = TypeVar("T")

router = APIRouter(route_class=JsonRoute, tags=["Tokenizer"])
MAX_TOKENS = 131_072
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class TokenizeRequest(ChatFields):
    model: str | None = None
    prompt: str | None = None
    tools: Tools = Field(default=[])
    add_special_tokens: bool = True
    """For a prompt. A chat template writes its own."""
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


async def run_tokenizer(work: Callable[[], T], characters: int) -> T:
    return await by_size(characters, LIGHT_INPUT, HEAVY_READING).run(work)


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: CurrentService, request: Request) -> Response:
    return await run_tokenizer(partial(_tokenize, body, service), len(await request.body()))


def _tokenize(body: TokenizeRequest, service: Service) -> Response:
    service.model_name(body.model)
    engine = service.engine
    tools = [tool.function.for_template() for tool in body.tools]
    prompt = body.prompt_or_chat(body.prompt, tools)
    if body.messages and body.add_special_tokens and "add_special_tokens" in body.model_fields_set:
        raise InvalidRequest("A chat template writes its own special tokens.", "add_special_tokens")
    ids = engine.vocabulary.encode_prompt(prompt, body.add_special_tokens, _most_tokens(engine))
    names = engine.vocabulary.prompt_names(ids) if body.return_token_strs else None
    return JSONResponse(
        {
            "count": len(ids),
            "max_model_len": engine.info.context,
            "tokens": ids,
            "token_strs": names,
        }
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: CurrentService) -> Json:
    service.model_name(body.model)
    vocabulary = (engine := service.engine).vocabulary
    if len(body.tokens) > (most := _most_tokens(engine)):
        raise InvalidRequest(f"tokens takes at most {most} ids.", "tokens")
    tokenizer = vocabulary.require_tokenizer("/detokenize", "tokens")
    vocabulary.check_ids(body.tokens, "tokens")
    return {"prompt": await run_tokenizer(partial(tokenizer.decode, body.tokens), len(body.tokens))}


@router.get("/tokenizer_info")
def tokenizer_info(service: CurrentService) -> Json:
    engine = service.engine
    tokenizer = engine.vocabulary.require_tokenizer("/tokenizer_info", "model")
    return {
        "tokenizer_class": type(tokenizer).__name__,
        "model_max_length": engine.info.context,
        "vocab_size": len(tokenizer),
        "chat_template": engine.vocabulary.chat_template,
        **{name: getattr(tokenizer, name) for name in _SPECIAL_TOKENS},
    }


def _most_tokens(engine: "Engine") -> int:
    """More than the context, since clients tokenize a text to learn where to cut it."""
    return max(MAX_TOKENS, 2 * engine.info.context)
