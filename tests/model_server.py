"""Loopback servers that strictly implement each engine's protocol over a real model, with fault injection."""

import base64
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from tiny_qwen import IMAGE_PLACEHOLDER

from sightrank import ContextError
from sightrank.documents.inputs import parse_content
from sightrank.readouts.paper import DEFAULT_INSTRUCTION
from sightrank.vlm.base import MessageStart, Prompt

CHAT_FIELDS = {"model", "messages", "max_tokens", "temperature", "top_p", "logprobs", "top_logprobs"}
SAMPLING_FIELDS = {"top_k", "min_p", "repetition_penalty", "chat_template_kwargs"}
TOKEN_ID_FIELDS = {"logprob_token_ids", "allowed_token_ids", "return_tokens_as_token_ids", "prompt_logprobs"}
FIELDS_BY_OWNER = {
    "openai": CHAT_FIELDS,
    "llamacpp": CHAT_FIELDS | {"chat_template_kwargs"},
    "sglang": CHAT_FIELDS | SAMPLING_FIELDS | {"separate_reasoning"},
    "vllm": CHAT_FIELDS | SAMPLING_FIELDS | TOKEN_ID_FIELDS,
}
RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}<Query>:{}\n<Document>:{}<|im_end|>\n<|im_start|>assistant\n"
)
POLL_INTERVAL_SECONDS = 0.01


def parse_message_content(content):
    """Convert OpenAI's content parts to strings and images."""
    prompt_parts = []
    for part in content:
        if part.get("text"):
            prompt_parts.append(part["text"])
        else:
            _, _, base64_data = part["image_url"]["url"].partition(",")
            prompt_parts.append(parse_content(base64.b64decode(base64_data), "").images[0])
    return prompt_parts


class ModelServer(ThreadingHTTPServer):
    """The chat server of the engine `owner`. An `old` vLLM ignores logprob_token_ids.

    Attributes:
        faults: A queue with one entry for each POST: an error status, or a function that transforms the response.
        bodies: The body of each POST to a /v1/ route.
        accepted_fields: The fields that a chat request may have.
        peak_concurrency: The maximum number of simultaneous requests so far.
    """

    daemon_threads = False
    request_queue_size = 128

    def __init__(self, backend, owner, *, old=False, api_key=None, delay_seconds=0.0):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.backend = backend
        self.owner = owner
        self.is_old_version = old
        self.api_key = api_key
        self.delay_seconds = delay_seconds
        self.accepted_fields = set(FIELDS_BY_OWNER[owner])

        self.faults = []
        self.bodies = []
        self.active_request_count = 0
        self.peak_concurrency = 0
        self.lock = threading.Lock()
        self.client_sockets = []
        threading.Thread(target=self.serve_forever, args=(POLL_INTERVAL_SECONDS,), daemon=True).start()

    def process_request(self, request, address):
        self.client_sockets.append(request)
        super().process_request(request, address)

    def __exit__(self, *_):
        """Join the handler threads. One that has used torch aborts the process if it ends during interpreter exit."""
        self.shutdown()
        for client_socket in self.client_sockets:
            with suppress(OSError):
                client_socket.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def handle_error(self, *_):
        """Ignore the broken pipe of a client that timed out."""

    def build_response(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": "served", "owned_by": self.owner, "max_model_len": 2048}]}
        if path == "/tokenize" and self.owner == "vllm":
            assert body["add_special_tokens"] is False
            return {"tokens": self.backend.chat_tokenizer.encode(body["prompt"])}
        if path == "/v1/decide":
            return self.build_decision(body)
        assert path == "/v1/chat/completions"
        return self.build_completion(body)

    def build_decision(self, body):
        assert body["thinking"] == "off"
        assert all(isinstance(part, str) or set(part) == {"image"} for part in body["state"])
        if body["kind"] == "noul":
            return {"probabilities": [0.25, 0.75], "usage": {"prompt_tokens": 9}}

        assert body["strategy"] == "single"
        assert 2 <= len(body["options"]) <= 16
        weights = np.arange(1, len(body["options"]) + 1)
        return {"probabilities": (weights / weights.sum()).tolist(), "usage": {"prompt_tokens": 9}}

    def build_completion(self, body):
        self.validate_chat_request(body)
        prompt_parts = []
        for message in body["messages"]:
            prompt_parts += [MessageStart(message["role"]), *parse_message_content(message["content"])]
        prompt = Prompt((), tuple(prompt_parts))
        text = self.backend.chat_tokenizer.render_prompt(prompt).suffix
        token_ids, logprobs = self.run_model(text, prompt.images)

        answer_logprobs = logprobs[-1].copy()
        if "Which letter" in text:  # answer the client's probe as a trained SmolVLM would
            answer_logprobs -= 3
            answer_logprobs[self.backend.chat_tokenizer.tokenizer.token_to_id("ĠA")] = -0.1

        top_logprobs = self.list_top_logprobs(body, answer_logprobs)
        response = {
            "choices": [{"logprobs": {"content": [{"top_logprobs": top_logprobs}]}}],
            "usage": {"prompt_tokens": len(token_ids)},
        }
        if "prompt_logprobs" in body:
            response["prompt_logprobs"] = [None]
            for position, token_id in enumerate(token_ids[1:]):
                response["prompt_logprobs"].append({str(token_id): {"logprob": logprobs[position, token_id]}})
        return response

    def validate_chat_request(self, body):
        assert body.keys() <= self.accepted_fields
        assert body["model"] == "served"
        assert body["logprobs"] is True
        assert body["max_tokens"] == body["temperature"] == body["top_p"] == 1
        if self.owner not in ("llamacpp", "sglang"):
            assert body["top_logprobs"] <= 20

    def run_model(self, text, images):
        """Return the token ids, and the next token's log-probabilities at each position."""
        model_inputs = self.backend._build_model_inputs(text, images)
        token_ids = model_inputs["input_ids"][0].tolist()
        self.backend._check_context_length(len(token_ids))
        with self.lock:
            logits = self.backend.model(**model_inputs).logits[0]
        return token_ids, logits.detach().log_softmax(-1).numpy().astype(float)

    def list_top_logprobs(self, body, logprobs):
        if "allowed_token_ids" in body:
            token_ids = body["allowed_token_ids"]
            logprobs = logprobs - np.logaddexp.reduce(logprobs[token_ids])
        elif "logprob_token_ids" in body and not self.is_old_version:
            token_ids = body["logprob_token_ids"]
        else:
            token_ids = np.argsort(-logprobs)[: body["top_logprobs"]].tolist()

        entries = []
        for token_id in token_ids:
            if body.get("return_tokens_as_token_ids"):
                token = f"token_id:{token_id}"
            else:
                token = self.backend.chat_tokenizer.tokenizer.decode([token_id])
            entries.append({"token": token, "logprob": logprobs[token_id]})
        return entries


class PoolingServer(ModelServer):
    """vLLM's pooling runner with Qwen3-VL-Reranker. An `old` one drops the instruction."""

    def __init__(self, processor, model, *, name="Qwen3-VL-Reranker-2B", template=True, pixels=1800 * 1024, **options):
        super().__init__(None, "vllm", **options)
        self.processor = processor
        self.model = model
        self.model_name = name
        self.has_template = template
        self.image_size = {"shortest_edge": 4096, "longest_edge": pixels}

    def build_response(self, path, body):
        if path == "/v1/models":
            root = "Qwen/Qwen3-VL-Reranker-2B"
            return {"data": [{"id": self.model_name, "root": root, "owned_by": "vllm", "max_model_len": 8192}]}

        assert path == "/v1/rerank"
        assert body["model"] == self.model_name
        assert body.keys() <= {"model", "query", "documents", "instruction"}
        model_inputs = self.encode_pair(body)
        label_ids = self.processor.tokenizer.convert_tokens_to_ids(["yes", "no"])
        with self.lock:
            yes_logit, no_logit = self.model(**model_inputs).logits[0, -1, label_ids]

        results = [{"index": 0, "relevance_score": (yes_logit - no_logit).sigmoid().item()}]
        return {"results": results, "usage": {"prompt_tokens": model_inputs["input_ids"].shape[1]}}

    def encode_pair(self, body):
        (document,) = body["documents"]
        query_text, query_images = render_rerank_input(body["query"])
        document_text, document_images = render_rerank_input(document)

        instruction = DEFAULT_INSTRUCTION
        if body.get("instruction") and not self.is_old_version:
            instruction = body["instruction"]

        if self.has_template:
            text = RERANKER_TEMPLATE.format(instruction, query_text, document_text)
        else:
            text = query_text + document_text
        images = query_images + document_images
        return self.processor(text=[text], images=images or None, return_tensors="pt", size=self.image_size)


def render_rerank_input(value):
    """Return the text of a query or a document, with a placeholder for each image, and its images."""
    if isinstance(value, str):
        return value, []
    prompt_parts = parse_message_content(value["content"])
    text = "".join(part if isinstance(part, str) else IMAGE_PLACEHOLDER for part in prompt_parts)
    images = [part.load() for part in prompt_parts if not isinstance(part, str)]
    return text, images


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        request_data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(request_data) if request_data else None

        fault = self.record_request(body)
        if body is not None:
            time.sleep(server.delay_seconds)
        status_code, response = self.dispatch_request(body, fault)
        with server.lock:
            server.active_request_count -= 1

        response_data = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(status_code)
        self.send_header("Content-Length", str(len(response_data)))
        self.end_headers()
        self.wfile.write(response_data)

    do_POST = do_GET

    def record_request(self, body):
        """Update the server's counters, and return the fault to inject, if any."""
        server = self.server
        with server.lock:
            server.active_request_count += 1
            server.peak_concurrency = max(server.peak_concurrency, server.active_request_count)
            if body is None or not self.path.startswith("/v1/"):
                return None
            server.bodies.append(body)
            return server.faults.pop(0) if server.faults else None

    def dispatch_request(self, body, fault):
        authorization = self.headers["Authorization"]
        if self.server.api_key and authorization != f"Bearer {self.server.api_key}":
            fault = 401
        if isinstance(fault, int):
            return fault, {"error": {"message": f"refused {authorization}"}}

        try:
            response = self.server.build_response(self.path, body)
            return 200, fault(response) if fault else response
        except ContextError:
            return 400, {"error": {"message": "This model's maximum context length is 2048 tokens."}}
        except (AssertionError, KeyError) as error:
            return 400, {"error": {"message": repr(error)}}

    def log_message(self, *_):
        pass
