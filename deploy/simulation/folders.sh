# Docker makes a missing mounted folder as root. This hands each to the containers' user.
set -eu
own() { mkdir -p "$@" && chown "$OWNER" "$@"; }
[ "$(stat -c %u /runs)" != 0 ] || own /runs
own /certs/server /runs/compose /runs/compose/result
for kind in data ledgers post; do own "/runs/compose/$kind"; done
for site in $SITES; do
    own "/certs/$site" "/runs/compose/data/$site" "/runs/compose/ledgers/$site" "/runs/compose/post/$site"
done
