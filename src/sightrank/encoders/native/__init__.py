"""The default encoders as hand-built OpenVINO graphs, which run faster than traced ones and compile without torch."""
