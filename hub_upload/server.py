"""Our subclasses of transformers' server. Its parts are private, so tests/compat lists what they rely on.

The model runs in a spawned process. That process unpickles our loader, and so imports this module and hybridlm.
"""

import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import tokenizers
import uvicorn
from tokenizers import decoders
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import CBGenerateRunner
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from modeling.families import FAMILIES
from modeling.plamo2.tokenization_plamo2 import BYTE_OF

from .stop_strings import StopStrings

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p")
_LOOKUP_DRAFTS = 7


class Runner(CBGenerateRunner):
    """Passes on a request's stop strings, penalty and seed, which transformers' runner drops when it batches."""

    def __init__(self, *args: object) -> None:
        self._stops: dict[int, StopStrings] = {}
        super().__init__(*args)

    def generate(
        self, request_id: int, inputs: dict[str, list[int]], settings: dict[str, object], stream: bool
    ) -> None:
        settings = {name: value for name, value in settings.items() if value is not None}
        if settings.pop("sequence_bias", None):
            raise ValueError("`logit_bias` is not supported. Leave it out.")
        strings = settings.pop("stop_strings", None)
        stops = StopStrings(strings, self.processor) if strings else None  # type: ignore[arg-type]
        if self._fail_if_worker_died(request_id):
            return
        self.manager.validate(inputs["input_ids"], **settings)  # the server answers a ValueError with status 400
        with self.manager.together():  # so that no output comes before the request is on record
            self.manager.add_request(inputs["input_ids"], str(request_id), streaming=stream or bool(stops), **settings)
            with self.lock:
                self.active_requests[request_id] = [stream, 0]
            if stops is not None:
                self._stops[request_id] = stops
        self.count_tokens(prompt=len(inputs["input_ids"]))

    def cancel(self, request_id: int) -> None:
        self._stops.pop(request_id, None)
        super().cancel(request_id)

    def _collect_output(self, output: GenerationOutput, *results: list[object]) -> None:
        if (stops := self._stops.get(int(output.request_id))) is not None:
            stops.take(output.generated_tokens, output.is_finished())
            output = replace(output, generated_tokens=list(stops.tokens))
            if stops.stopped:
                self.manager.cancel_request(output.request_id)
                output.status = RequestStatus.FINISHED
            if output.is_finished():
                self._stops.pop(int(output.request_id), None)
        super()._collect_output(output, *results)


def _byte_decoder(tokenizer: PreTrainedTokenizerBase) -> tokenizers.Tokenizer:
    """Decodes as PLaMo's tokenizer does: the pieces' bytes, joined. Two may be equal, so each begins with its id."""
    letters, special = bytes_to_unicode(), tokenizer.all_special_tokens
    pieces = {}
    for piece, number in tokenizer.get_vocab().items():
        spelled = "".join(letters[byte] for byte in BYTE_OF.get(piece) or piece.encode())
        pieces[piece if piece in special else f"{number} {spelled}"] = number
    decoder = tokenizers.Tokenizer(tokenizers.models.WordLevel(pieces))
    decoder.decoder = decoders.Sequence([decoders.Replace(tokenizers.Regex(r"^\d+ "), ""), decoders.ByteLevel()])
    decoder.add_special_tokens(special)
    return decoder


class Loader(model_manager.ModelLoader):
    drafter: str | None = None

    def load_config(self, model_id: str) -> tuple[object, object]:
        config, generation_config = super().load_config(model_id)
        if config.model_type not in FAMILIES:
            raise ValueError(f"{model_id} is a {config.model_type} model. Serve it with `transformers serve`.")
        # The server would pass these off as each request's own. The manager has them, and samples if a request asks.
        for name in _SAMPLING:
            setattr(generation_config, name, None)
        return config, generation_config

    def load_processor(self, model_id: str) -> PreTrainedTokenizerBase:
        tokenizer = super().load_processor(model_id)
        if not hasattr(tokenizer, "_tokenizer"):  # PLaMo's is in Python, and the server streams through a Rust decoder
            tokenizer._tokenizer = _byte_decoder(tokenizer)
        return tokenizer

    def load_model_and_processor(
        self, model_id: str, on_progress: Callable[[object], None] | None = None
    ) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        model_manager.CBGenerateRunner = Runner
        model, tokenizer = super().load_model_and_processor(model_id, on_progress)
        if self.drafter == "lookup":
            model.generation_config.prompt_lookup_num_tokens = _LOOKUP_DRAFTS
        elif self.drafter == "mtp":
            model.generation_config.use_mtp = True
        elif self.drafter is not None:
            assistant = AutoModelForCausalLM.from_pretrained(self.drafter, dtype=model.dtype, device_map=model.device)
            model.init_continuous_batching = partial(model.init_continuous_batching, assistant_model=assistant)
        return model, tokenizer


class Server(Serve):
    """Creating it runs it, until it is stopped."""

    def __init__(self, listener: socket.socket, model: str, device: str, dtype: str, drafter: str | None) -> None:
        self._listener, self._drafter = listener, drafter
        host, port = listener.getsockname()[:2]
        super().__init__(model, continuous_batching=True, device=device, dtype=dtype, host=host, port=port)

    def run(self) -> None:
        self.loader.__class__, self.loader.drafter = Loader, self._drafter
        address = f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}/v1"
        ready = f"hybridlm: ready, serving {self.force_model} at {address}"

        class Announcing(uvicorn.Server):
            async def startup(self, sockets: list[socket.socket] | None = None) -> None:
                await super().startup(sockets)
                print(ready, flush=True)

        uvicorn.Server = Announcing  # type: ignore[misc]
        super().run(self._listener)
