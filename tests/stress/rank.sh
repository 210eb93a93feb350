#!/bin/sh
# A rank of the chaos run, which does as the CHAOS_ variables say. rank.py is its twin.
# It forks only for a leftover or a save, so that a low process limit hits gpurun alone.

note() {
    echo "$1 $TORCHELASTIC_RESTART_COUNT $RANK $$ $TORCHELASTIC_ERROR_FILE" >>"$CHAOS_JOURNAL"
}

save=$CHAOS_SAVES/$TORCHELASTIC_RESTART_COUNT.$RANK

begin_save() {
    exec 3>"$save"
    printf '%131072s' '' >&3
    note saving
}

end_save() {
    for _ in 1 2 3 4 5 6 7; do
        sleep 0.1
        printf '%32768s' '' >&3
    done
    exec 3>&-
    note saved
}

if [ "$1" = upload ]; then
    begin_save
    end_save
    exit
fi
if [ "$1" = layout ]; then
    note layout
    [ "$CHAOS_HANDSHAKE$RANK" = mismatch1 ] && size=5 || size=4
    echo "{\"format\": 1, \"tensors\": [{\"name\": \"w\", \"dtype\": \"float32\", \"shape\": [$size]}]}"
    exit
fi

trap : USR1
case $CHAOS_ON_STOP in
save) trap 'exit 0' TERM INT HUP QUIT ;;
fail) trap 'exit 9' TERM INT HUP QUIT ;;
ignore) trap '' TERM INT HUP QUIT ;;
esac
[ "$CHAOS_WORK" = handler ] && trap 'trap "" TERM INT HUP QUIT; begin_save; end_save; exit 0' TERM INT HUP QUIT
case $CHAOS_LEFTOVER in
child) sleep 600 & ;;
daemon) (trap '' TERM && exec setsid sleep 600) & ;;
esac
case "$CHAOS_WORK $RANK: $CHAOS_FAILURES " in
*" $TORCHELASTIC_RESTART_COUNT:0:"*) note up ;;
"midway 0:"*)
    begin_save
    note up
    end_save
    ;;
midway*)
    until [ -s "$CHAOS_SAVES/$TORCHELASTIC_RESTART_COUNT.0" ]; do sleep 0.01; done
    sleep 0.05
    note up
    ;;
*) note up ;;
esac

case $CHAOS_CHATTER in
line) echo "rank $RANK" && echo "rank $RANK" >&2 ;;
unfinished) printf 'step 1\rstep 2' ;;
flood) for _ in 1 2 3 4 5 6 7 8; do printf '%40000s\n' "$RANK"; done ;;
esac

case " $CHAOS_FAILURES " in
*" $TORCHELASTIC_RESTART_COUNT:$RANK:exit "*)
    note fail
    exit $((10 + RANK))
    ;;
*" $TORCHELASTIC_RESTART_COUNT:$RANK:crash "*)
    note fail
    kill -SEGV $$
    ;;
*" $TORCHELASTIC_RESTART_COUNT:$RANK:raise "*)
    note fail
    printf 'Traceback (most recent call last):\n  File "t.py", line 1, in f\nValueError: chaos\n' >&2
    exit 1
    ;;
esac
until read -r _ <"$CHAOS_GATE"; do :; done
[ "$CHAOS_WORK" = upload ] && setsid -f "$0" upload
note "done"
