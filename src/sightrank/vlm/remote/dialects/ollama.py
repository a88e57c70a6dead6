"""The dialect of Ollama."""

from typing import Any

from sightrank.documents.lazy_image import LazyImage
from sightrank.vlm.base import Prompt
from sightrank.vlm.chat import Message
from sightrank.vlm.remote.dialects.openai import OpenAiDialect


class OllamaDialect(OpenAiDialect):
    """Ollama's native chat route, on which reasoning and truncation can be disabled."""

    name = "ollama"
    can_truncate = False
    needs_reasoning_effort = False

    def request_completion(self, prompt: Prompt, **fields: object) -> Any:
        body = {
            "model": self.model_name,
            "messages": self._build_single_part_messages(prompt),
            "logprobs": True,
            "options": {"num_predict": 1},
            "stream": False,
            "think": False,
            "truncate": False,
            "shift": False,
            **fields,
        }
        response = self.connection.request_json("/api/chat", body)
        return {
            "choices": [{"logprobs": {"content": response.get("logprobs")}}],
            "usage": {"prompt_tokens": response.get("prompt_eval_count", 0)},
        }

    def build_image_part(self, image: LazyImage) -> Message:
        _, _, base64_data = self.encode_image(image).partition(",")
        return {"type": "image", "image": base64_data}

    def _build_single_part_messages(self, prompt: Prompt) -> list[Message]:
        """Make each part a message, as Ollama's OpenAI route does. Within one message, images precede the text."""
        messages = []
        for message in self.format_messages(prompt.prefix + prompt.suffix):
            for part in message["content"]:
                images = [part["image"]] if "image" in part else []
                messages.append({"role": message["role"], "content": part.get("text", ""), "images": images})
        return messages
