# The daemon. Build it from the repository's root; docs/backends.md has the rest.
ARG PYTHON_IMAGE=python:3.12-slim

FROM ${PYTHON_IMAGE} AS build
COPY . /src
RUN python3 -m venv /opt/shortcue \
    && /opt/shortcue/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/shortcue /opt/shortcue
# It listens on every address, so it needs the key in SHORTCUE_API_KEY, unless --policy names another policy.
COPY --from=build /src/deploy/policy.yaml /opt/shortcue/policy.yaml
ENV SHORTCUE_POLICY=/opt/shortcue/policy.yaml
# Stored jobs, learned state and downloads go under HOME.
RUN useradd --uid 10001 --create-home --home-dir /data shortcue
ENV PATH=/opt/shortcue/bin:${PATH} HOME=/data PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
VOLUME /data

EXPOSE 8080
HEALTHCHECK --interval=10s --start-period=5m \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["shortcue"]
CMD ["serve", "--host", "0.0.0.0"]
