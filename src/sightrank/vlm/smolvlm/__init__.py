"""SmolVLM and SmolVLM2 for the batched backend, on OpenVINO or torch."""
