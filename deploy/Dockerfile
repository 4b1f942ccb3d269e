# From the repository's root:
#   docker build -f deploy/Dockerfile --target site -t oncofed-site .
# Add --build-arg TORCH=cuda for a site with an NVIDIA GPU. Triton, which draws its noise, needs gcc.
ARG BASE=docker.io/library/python:3.14-slim-bookworm

FROM ${BASE} AS libraries
ARG TORCH=cpu
ENV PATH=/opt/oncofed/bin:$PATH PIP_NO_CACHE_DIR=1
COPY pyproject.toml constraints.txt /source/
RUN set -e; python -m venv /opt/oncofed; cd /source; \
    case "$TORCH" in \
        cpu) pip install --no-deps -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch torchvision ;; \
        cuda) apt-get update; apt-get install -y --no-install-recommends gcc libc6-dev; rm -r /var/lib/apt/lists ;; \
        *) echo "TORCH is cpu or cuda, not $TORCH" >&2; exit 2 ;; \
    esac; \
    python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt; \
    pip install -c constraints.txt -r requirements.txt

FROM libraries AS installed
COPY . /source
RUN pip install --no-deps /source \
    && useradd --uid 1000 oncofed \
    && install -d -o oncofed -g oncofed -m 700 /study /site /ledger
# Only /tmp and the mounted folders are written, so the root can be read-only.
ENV HOME=/tmp USER=oncofed
USER 1000:1000

FROM installed AS server
HEALTHCHECK --interval=10s --start-period=5m CMD find /study/live.json -mmin -1 | grep -q .
ENTRYPOINT ["oncofed"]
CMD ["server", "/study", "--listen", "0.0.0.0"]

FROM installed AS site
HEALTHCHECK --interval=10s --start-period=10m CMD test -e /site/report.html \
    || find /site/metrics.prom -mmin -1 | xargs -r grep '^oncofed_site_connected 1' | grep -q .
ENTRYPOINT ["sh", "/source/deploy/site.sh"]
