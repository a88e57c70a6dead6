"""The dialect of JEV's decision route."""

from typing import Any

import numpy as np

from sightrank.documents.lazy_image import LazyImage
from sightrank.errors import UnreadableError
from sightrank.vlm.base import Decision, LogprobOutput, Prompt
from sightrank.vlm.chat import Message
from sightrank.vlm.remote.dialects.base import Dialect, get_prompt_tokens

_MIN_TOTAL_PROBABILITY = 0.98
_MAX_TOTAL_PROBABILITY = 1.02


class JevDialect(Dialect):
    """JEV's decision head. The server builds the prompt from the paper's state and question."""

    name = "jev"
    is_decision_model = True

    def fetch_logprobs(self, prompt: Prompt) -> LogprobOutput:
        decision = prompt.decision
        if decision is None:
            raise UnreadableError("JEV's /v1/decide serves the paper's two readouts only.")
        if len(decision.options) == 1:  # JEV rejects a single option, whose probability is 1
            return LogprobOutput(np.zeros(1), 0, is_renormalized=True)

        response = self.connection.request_json("/v1/decide", self._build_body(prompt, decision))
        if decision.options:
            logprobs = _parse_logprobs(response, len(decision.options))
        else:
            no_logprob, yes_logprob = _parse_logprobs(response, option_count=2)
            logprobs = np.array([yes_logprob, np.nan, no_logprob, np.nan])  # for "yes", "Yes", "no" and "No"
        return LogprobOutput(logprobs, get_prompt_tokens(response), is_renormalized=True)

    def build_image_part(self, image: LazyImage) -> Message:
        return {"type": "image", "image": self.encode_image(image)}

    def _build_body(self, prompt: Prompt, decision: Decision) -> Message:
        state_parts = (prompt.prefix + prompt.suffix)[:-1]  # the last part is the question
        content = self.format_messages(state_parts)[0]["content"]
        state = [part["text"] if "text" in part else {"image": part["image"]} for part in content]

        body: Message = {"kind": "noul", "state": state, "question": decision.question, "thinking": "off"}
        if decision.options:
            body |= {"kind": "choice", "options": decision.options, "strategy": "single"}
        return body


def _parse_logprobs(response: Any, option_count: int) -> np.ndarray:
    probabilities = np.array(response["probabilities"], dtype=float)
    if probabilities.shape != (option_count,):
        raise ValueError(f"probabilities has the shape {probabilities.shape}, for {option_count} options")
    if probabilities.min() < 0 or not _MIN_TOTAL_PROBABILITY < probabilities.sum() < _MAX_TOTAL_PROBABILITY:
        raise ValueError("probabilities must be non-negative and sum to 1")

    logprobs: np.ndarray = np.log(np.maximum(probabilities, np.finfo(float).tiny))
    return logprobs
