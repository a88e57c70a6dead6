"""Both forms of an int8 layer, whichever of them this CPU would select."""

import numpy as np
import pytest
import torch

from sightrank.runtime import export
from sightrank.runtime.graphs import Graph
from sightrank.runtime.model_cache import CompiledModel


@pytest.mark.parametrize("use_convolutions", [False, True], ids=["matrix_product", "convolution"])
def test_compiled_layer_approximates_float32_at_other_input_shape(use_convolutions, tmp_path, monkeypatch):
    monkeypatch.setenv("SIGHTRANK_CACHE", str(tmp_path))
    monkeypatch.setattr(export, "should_use_convolutions", lambda: use_convolutions)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(64, 96))
    inputs = torch.randn(3, 7, 64)
    expected_output = layers(inputs).detach().numpy()

    @torch.no_grad()
    def build_graph(output_directory):
        export.quantize_linear_layers(layers, weight_levels=63, rotate=True)
        export.write_graph(output_directory / "layer.blob", layers, [torch.zeros(2, 5, 64)], [[-1, -1, 64]], {})

    graph = Graph(CompiledModel("layer", build_graph), "layer", {})

    (batch_outputs,) = graph.run([[inputs.numpy()]])

    (output,) = batch_outputs
    np.testing.assert_allclose(output, expected_output, atol=0.05)
