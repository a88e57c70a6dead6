"""What the VLM and the encoders share: checkpoints, devices, loading, OpenVINO export and compiled models."""
