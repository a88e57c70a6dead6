# docker build -t sightrank .
# docker run -p 8765:8765 -e SIGHTRANK_API_KEY -v "$PWD/docs:/docs:ro" -v sightrank:/data sightrank
FROM python:3.14-slim

# The CPU build of torch is several gigabytes smaller.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir torch --index-url "$TORCH_INDEX"
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source[server,mcp]" && rm -rf /source

RUN useradd --create-home --uid 1000 sightrank && install -d -o sightrank /data /docs
USER sightrank
# It also compiles the models for this CPU. On another kind, the first start compiles them again.
RUN sightrank fetch
ENV HF_HUB_OFFLINE=1

VOLUME /data
EXPOSE 8765
# The port opens once the models are loaded and have run. The start period allows for compiling them again.
HEALTHCHECK --start-period=300s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8765/health')"]
ENTRYPOINT ["sightrank"]
CMD ["serve", "/docs", "--host", "0.0.0.0", "--cache-dir", "/data"]
