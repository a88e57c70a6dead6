"""Records what reaches a local VLM."""

from sightrank.vlm.batched.backend import BatchedBackend


def record_vlm_prompts(monkeypatch):
    """Return a list that receives each prompt that a batched backend runs from now on."""
    recorded_prompts = []
    compute_logprobs = BatchedBackend.compute_logprobs

    def record_prompts(backend, prompts):
        recorded_prompts.extend(prompts)
        return compute_logprobs(backend, prompts)

    monkeypatch.setattr(BatchedBackend, "compute_logprobs", record_prompts)
    return recorded_prompts
