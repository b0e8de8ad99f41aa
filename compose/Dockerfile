# From the repository's root: docker build --file compose/Dockerfile --tag wardmesh .
FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/wardmesh
ENV PATH=/opt/wardmesh/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
# The default build of torch brings several GB of CUDA.
RUN pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY . .
RUN pip install --constraint constraints.txt .

FROM python:3.11-slim-bookworm
# A new volume takes its owner from the folder that it is mounted on.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends mosquitto openssl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin wardmesh \
    && install --directory --owner wardmesh --group wardmesh --mode 700 \
        /node /hospitals/north /hospitals/south /hospitals/east
COPY --from=build /opt/wardmesh /opt/wardmesh
COPY compose/healthcheck.py compose/setup.sh /opt/wardmesh/
ENV PATH=/opt/wardmesh/bin:$PATH
USER 10001:10001
HEALTHCHECK --start-period=60s --timeout=15s CMD ["python", "/opt/wardmesh/healthcheck.py", "/node"]
ENTRYPOINT ["wardmesh"]
CMD ["run", "/node"]
