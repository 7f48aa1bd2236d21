# shellcheck shell=bash disable=SC2034 # The scripts that source this use its variables.
# What the benchmarks that need PostgreSQL share: a temporary folder, a loopback address, and processes that end with them.

die() { echo "${0##*/}: $*" >&2; exit 2; }

root=$(dirname "$(realpath "$0")")/..
binary=$(realpath -m "${METASRV_BIN:-$root/target/release/metasrv}")
[[ -x $binary ]] || die "$binary is missing. Run: cargo build --release"
tools=$("$root/scripts/test" --env)
eval "$tools"
postgres=$METASRV_TEST_POSTGRES
# The caller's settings must not reach the processes.
unset "${!METASRV_@}" "${!PG@}"

# A loopback address of its own lets the ports be fixed.
host=127.$((RANDOM % 250 + 1)).$((RANDOM % 250 + 1)).$((RANDOM % 250 + 1))
server=$host:23001
folder=$(mktemp -d)
cd "$folder" || exit
declare -A pids

# PostgreSQL refuses to run as root.
as_owner=()
if ((EUID == 0)); then
    owner=$(id -un postgres 2>/dev/null || echo nobody)
    chown "$owner" "$folder"
    as_owner=(setpriv --reuid "$owner" --regid "$(id -g "$owner")" --clear-groups)
fi

# stop NAME: SIGINT stops each of these programs at once, and cleanly.
stop() {
    { kill -INT "${pids[$1]}" && wait "${pids[$1]}"; } 2>/dev/null || true
    unset "pids[$1]"
}

clean_up() {
    local name
    for name in "${!pids[@]}"; do stop "$name"; done
    rm -rf "$folder"
}
trap clean_up EXIT

# start NAME COMMAND...
start() {
    "${@:2}" >"$1.log" 2>&1 &
    pids[$1]=$!
}

# await WHAT COMMAND...
await() {
    local deadline=$((SECONDS + 120))
    until "${@:2}" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || die "gave up waiting for $1:"$'\n'"$(tail -n 5 ./*.log)"
        sleep 0.1
    done
}

cli() { "$binary" --server "$server" --timeout 120 "$@"; }

# nodes_are_alive COUNT
nodes_are_alive() { [[ $(cli --json node list | grep -c '"alive":true') == "$1" ]]; }

# start_postgres NAME PORT
start_postgres() {
    "${as_owner[@]}" "$postgres/initdb" -D "$1" --no-sync --auth=trust --encoding=UTF8 --locale=C -U postgres >/dev/null
    echo "host all all 127.0.0.0/8 trust" >>"$1/pg_hba.conf"
    start "$1" "${as_owner[@]}" "$postgres/postgres" -D "$1" -h "$host" -p "$2" -k '' -c wal_level=logical
    await "the $1" "$postgres/pg_isready" -h "$host" -p "$2" -U postgres
}

# summarize FILE: prints its median and its worst.
summarize() {
    sort -n "$1" | awk '{ ms[NR] = $1 } END { printf "%d %d\n", (ms[int((NR + 1) / 2)] + ms[int(NR / 2) + 1]) / 2, ms[NR] }'
}

status=0
verdict() { if (($1)); then echo met; else echo MISSED; status=1; fi; }
