# The site image's entry point. With arguments it is the oncofed command. With none it makes the
# site's keys, waits for its admin's approval, and takes part.
set -eu
[ $# -eq 0 ] || exec oncofed "$@"

trap 'exit 0' TERM INT
pause() { sleep "$1" & wait $!; }

if [ ! -e /site/site.toml ]; then
    oncofed site init /site --name "${SITE_NAME:?Give the site a name with -e SITE_NAME=...}" \
        --ledger /ledger ${NEW_LEDGER:+--new-ledger}
fi
if [ -e /site/report.html ]; then
    echo "The study has finished. Remove this container."
    while true; do pause 3600; done  # exiting would only have it restarted
fi
[ -e /site/approval.toml ] || echo "Waiting for: oncofed site approve /site INVITATION ..."
until [ -e /site/approval.toml ]; do pause 2; done
exec oncofed site run /site
