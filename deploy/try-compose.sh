#!/usr/bin/env bash
# Builds the images from a fresh clone, runs docker-compose.yml on podman, and checks the result.
# Run it as root, with podman, runc, netavark, aardvark-dns, iptables, curl and docker-compose.
#
#   deploy/try-compose.sh WEIGHTS.safetensors NEW_FOLDER [OPTION OF podman build]...
#
# The containers run in a network namespace with no way out, hence the ResNet-50 weights as a file.
set -euo pipefail
weights=$(realpath "$1") clone=$(realpath -m "$2")
shift 2

if [ -z "${INSIDE:-}" ]; then
    git clone --quiet "$(dirname "$0")/.." "$clone"
    export CONTAINERS_CONF=$clone/containers.conf
    cat > "$CONTAINERS_CONF" <<'CONF'
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[network]
network_backend = "netavark"
CONF
    for target in server site; do
        podman build --format docker --layers --isolation chroot "$@" \
            -f "$clone/deploy/Dockerfile" --target $target -t "docker.io/library/oncofed-$target" "$clone"
    done
    INSIDE=1 exec unshare --net --mount "$0" "$weights" "$clone"
fi

cd "$clone"
ip link set lo up
podman system service --time 0 "unix://$clone/podman.sock" &
service=$!
export DOCKER_HOST=unix://$clone/podman.sock STUDY_OPTIONS="--set pretrained=/weights.safetensors"
install -m 644 "$weights" weights.safetensors
echo 'services: { server: { volumes: ["./weights.safetensors:/weights.safetensors:ro"] } }' \
    > docker-compose.override.yml
trap 'podman rm --force --ignore lone-server north south; docker-compose logs --no-color > compose.log; docker-compose down; kill $service' EXIT
await() { for _ in $(seq 900); do "$@" > /dev/null 2>&1 && return; sleep 1; done; echo "Timed out: $*"; exit 1; }
expect() { [ "$2" = "$3" ] && echo "ok  $1" || { echo "FAILED  $1: '$2', not '$3'"; exit 1; }; }
inspect() { podman inspect --format "$2" "oncofed-$1-1"; }
await test -S podman.sock
docker-compose up --detach --no-build server site-{1..5}

await grep -q '"event":"committed"' certs/server/audit.jsonl
for name in server site-1; do
    await podman healthcheck run "oncofed-$name-1"
    expect "$name is healthy, and not root" "$(podman exec "oncofed-$name-1" id -u)" 1000
    expect "$name has a read-only root" "$(inspect $name '{{.HostConfig.ReadonlyRootfs}}')" true
done
site() { podman exec oncofed-site-1-1 sh -c "$1"; }
expect "a site cannot write its data" "$(site 'touch /data/x 2>&1 | grep -c Read-only')" 1
expect "a site sees one signing key" "$(site 'find / -name signing.key 2>/dev/null || true')" /site/signing.key
expect "a site listens on no port" "$(site 'cat /proc/net/tcp* | grep -c " 0A " || true')" 0
address=$(docker-compose logs server | sed -n 's/.*The dashboard: //p' | tail -n 1)
expect "the dashboard answers" "$(curl -s --noproxy '*' -o dashboard.html -w '%{http_code}' "$address")" 200

for name in site-1 server; do
    started=$SECONDS
    docker-compose stop --timeout 10 $name
    expect "$name stops cleanly, in $((SECONDS - started)) s" "$(inspect $name '{{.State.ExitCode}}')" 0
done
docker-compose up --no-build
expect "the report is on the host" "$(grep -c 'rounds: all rounds done.<' runs/compose/result/report.html)" 1
expect "six parties hold one model" \
    "$(sha256sum certs/*/model/model.safetensors | cut -c-64 | uniq -c | awk '{print $1}')" 6
expect "each site has its report" "$(find certs/site-* -name report.html | wc -l)" 5
cat runs/compose/result/outcome.json

# A study by the commands in docs/containers.md, with each site in one `run`.
install -d -o 1000 -g 1000 lone/{study,north,south,north-ledger,south-ledger}
confined=(--read-only --tmpfs /tmp --cap-drop ALL --network oncofed_hospitals)
coordinator=(-v "$PWD/lone/study:/study" -v "$PWD/weights.safetensors:/weights.safetensors:ro")
for name in north south; do
    podman run -d --name $name "${confined[@]}" -e SITE_NAME=$name -e NEW_LEDGER=yes \
        -v "$PWD/lone/$name:/site" -v "$PWD/lone/$name-ledger:/ledger" \
        -v "$PWD/runs/compose/data/site-1:/data:ro" oncofed-site
    await cp lone/$name/request.toml lone/$name.toml
    coordinator+=(-v "$PWD/lone/$name.toml:/$name.toml:ro")
done
# shellcheck disable=SC2086
podman run --rm "${confined[@]}" "${coordinator[@]}" oncofed-server study init /study --synthetic \
    --task lung-nodule --positive-label lesion --host lone-server --port 443 --preset pilot $STUDY_OPTIONS
podman run --rm "${confined[@]}" "${coordinator[@]}" oncofed-server study enrol /study /{north,south}.toml
podman run -d --name lone-server "${confined[@]}" "${coordinator[@]}" \
    --sysctl net.ipv4.ip_unprivileged_port_start=443 oncofed-server
await test -e lone/study/live.json
for name in north south; do
    cp -r lone/study/invitations/$name runs/compose/data/site-1/
    given=(/site "/data/$name" --manifest /data/manifest.csv)
    podman exec $name oncofed site check "${given[@]}"
    echo y | podman exec -i $name oncofed site approve "${given[@]}" --approver Ada --ethics none | tail -n 3
done
expect "sites in one run each finish a study on port 443" "$(podman wait lone-server north south | xargs)" "0 0 0"
