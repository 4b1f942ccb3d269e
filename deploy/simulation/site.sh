# Plays a hospital's admin. The site's keys are made here, and no other container mounts them.
set -eu
trap 'exit 0' TERM INT

if [ ! -e /site/site.toml ]; then
    oncofed site init /site --name "$SITE_NAME" --ledger /ledger --new-ledger
fi
if [ ! -e /site/approval.toml ]; then
    cp /site/request.toml /post/.request && mv /post/.request /post/request.toml
    until [ -s /post/fingerprint ]; do sleep 1; done
    oncofed site approve /site /post --manifest /data/manifest.csv --approver simulation \
        --ethics none --fingerprint "$(cat /post/fingerprint)" > /tmp/shown &
    wait $!
    tail -n 3 /tmp/shown
fi
exec oncofed site run /site
