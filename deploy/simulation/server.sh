# Plays the coordinator. /post stands for the e-mail and the telephone between the parties.
set -eu
trap 'exit 0' TERM INT

if [ ! -e /study/study.toml ]; then
    # shellcheck disable=SC2086
    oncofed study init /study --task "$TASK" --positive-label "a synthetic lesion" --host server \
        --synthetic $STUDY_OPTIONS
fi
if [ ! -e /study/invitations ]; then
    for site in $SITES; do
        until [ -e "/post/$site/request.toml" ]; do sleep 1; done
    done
    oncofed study enrol /study /post/*/request.toml
fi
fingerprint=$(oncofed study packet /study/study.toml | sed -n 's/^Fingerprint //p')
for site in $SITES; do
    cp /study/invitations/"$site"/* "/post/$site/"
    echo "$fingerprint" > "/post/$site/fingerprint"
done

oncofed study dashboard /study --listen 0.0.0.0 --forwarded &
exec oncofed server /study --listen 0.0.0.0
