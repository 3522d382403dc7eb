"""A model's tokenizer over HTTP, at the routes that vLLM chose and lm-eval looks for."""

from fastapi import APIRouter, Request
from pydantic import BaseModel

from ssmrt.runtime import InputError
from ssmrt.runtime.text.tokenizer import Tokenizer
from ssmrt.server.http.bodies import body_schema, off_loop
from ssmrt.server.http.errors import OpenAIError
from ssmrt.server.openai_api.requests import Fields, TokenIds
from ssmrt.server.service import Call

router = APIRouter(tags=["Tokenizer"], responses={"4XX": {"model": OpenAIError}})


class TokenizeRequest(Fields):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: TokenIds


class Tokens(BaseModel):
    count: int
    tokens: list[int]


class Text(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None


@router.post("/tokenize", openapi_extra=body_schema(TokenizeRequest))
async def tokenize(request: Request) -> Tokens:
    call = Call(request)
    asked = await call.parse(TokenizeRequest)
    tokenizer = _tokenizer(call, asked.model)
    tokens = await call.tokenize(
        lambda: tokenizer.encode(asked.prompt, add_special_tokens=asked.add_special_tokens)
    )
    return Tokens(count=len(tokens), tokens=list(tokens))


@router.post("/detokenize", openapi_extra=body_schema(DetokenizeRequest))
async def detokenize(request: Request) -> Text:
    call = Call(request)
    asked = await call.parse(DetokenizeRequest)
    tokenizer = _tokenizer(call, asked.model)
    count = call.generator(asked.model).metadata.token_count
    if asked.tokens and not 0 <= min(asked.tokens) <= max(asked.tokens) < count:
        raise InputError(f"token ids must be from 0 to {count - 1}")
    text = await off_loop(
        len(asked.tokens), lambda: tokenizer.decode(asked.tokens, skip_special_tokens=False)
    )
    return Text(prompt=text)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> TokenizerInfo:
    call = Call(request)
    _tokenizer(call, model)
    metadata = call.generator(model).metadata
    special = {
        key: metadata.special_tokens.get(key) for key in ("bos_token", "eos_token", "pad_token")
    }
    return TokenizerInfo(**special, chat_template=metadata.chat_template)


def _tokenizer(call: Call, model: str | None) -> Tokenizer:
    tokenizer = call.generator(model).tokenizer
    if tokenizer is None:
        raise InputError("the model has no tokenizer; export it with --tokenizer")
    return tokenizer
