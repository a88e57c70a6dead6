"""Decides whether a default encoder has the architecture that its hand-built graph implements."""

from sightrank.encoders.config import read_encoder_config, read_json
from sightrank.encoders.spec import Role
from sightrank.runtime.checkpoint import Checkpoint

# The values of config.json that the graphs assume. After an upstream change to one of them, the model is traced.
_REQUIRED_VALUES: dict[Role, dict[str, object]] = {
    "text": {"model_type": "modernbert", "hidden_activation": "silu", "mlp_bias": False, "rope_parameters": None},
    "cross": {"model_type": "xlm-roberta", "hidden_act": "gelu", "type_vocab_size": 1},
    "picture": {"model_type": "siglip"},
}


def has_native_graph(checkpoint: Checkpoint, role: Role) -> bool:
    """Return whether `native.export` can compile `checkpoint`, which must be the default encoder of `role`."""
    encoder_config = read_encoder_config(checkpoint, role)
    if encoder_config.pooling not in ("cls", "logit") or encoder_config.truncate_dim or encoder_config.do_lower_case:
        return False
    model_config = read_json(checkpoint.directory / "config.json")
    return all(model_config.get(name) == value for name, value in _REQUIRED_VALUES[role].items())
