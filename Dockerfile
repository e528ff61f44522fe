FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY protos protos
COPY allocator allocator
COPY agents agents
RUN python -m venv /opt/offerd && /opt/offerd/bin/pip install --no-cache-dir .

FROM python:3.11-slim
COPY --from=build /opt/offerd /opt/offerd
# A new volume takes its owner from the directory that it is mounted on.
RUN ln -s /opt/offerd/bin/offerd /usr/local/bin/offerd \
    && useradd --create-home --uid 7050 offerd \
    && install -d -o offerd -g offerd /var/lib/offerd/master /var/lib/offerd/join
USER offerd
WORKDIR /home/offerd
EXPOSE 7050 7080
ENTRYPOINT ["offerd"]
CMD ["--help"]
