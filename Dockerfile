FROM python:3.12-bookworm AS build
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY kernels kernels
COPY src src
RUN python -m venv /opt/echoic && /opt/echoic/bin/pip install --no-cache-dir .

FROM python:3.12-slim-bookworm
RUN useradd --uid 1000 --create-home echoic && install -d -o echoic -m 700 /cache
COPY --from=build /opt/echoic /opt/echoic
ENV PATH=/opt/echoic/bin:$PATH XDG_CACHE_HOME=/cache
USER 1000
# Models and the disk cache.
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=9); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["echoic", "serve", "--host", "0.0.0.0", "--disk-cache", "/cache/echoic/kv"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]
