# shellcheck shell=bash
# Finds the programs that the tests need, and fetches the missing ones into a cache folder. Sourced, not run.
# Packages are unpacked, never installed, so this needs no root and leaves no service behind.
# Each find_ function sets a variable, unless the caller has set it.

if [[ -n ${METASRV_TEST_CACHE:-} ]]; then
    cache=$(realpath -m "$METASRV_TEST_CACHE")
elif ((EUID == 0)); then
    # PostgreSQL will run as another user, who cannot enter root's home.
    cache=/var/cache/metasrv-test
else
    cache=${XDG_CACHE_HOME:-$HOME/.cache}/metasrv-test
fi

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@"; exit 1; }

# The package lists are the cache's own, since the system's may be missing, stale or read-only.
apt_options=(-qq -o "Dir::State::Lists=$cache/apt/lists" -o "Dir::Cache=$cache/apt/cache" -o Debug::NoLocking=1
    -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3)

# update_lists WHAT VARIABLE
update_lists() {
    command -v apt-get >/dev/null || die "$1 is missing, and there is no apt-get to fetch it. Install it, or set $2"
    [[ -z ${lists_updated:-} ]] || return 0
    mkdir -p "$cache/apt/lists/partial" "$cache/apt/cache/archives/partial"
    apt-get "${apt_options[@]}" update >&2 || say "some package lists could not be fetched; trying with the others"
    lists_updated=1
}

# unpack FOLDER PACKAGE...: unpacks the packages, and the libraries they need that this machine lacks.
unpack() {
    local folder=$1 plan libraries archive
    shift
    say "fetching $* into $folder"
    plan=$(apt-get "${apt_options[@]}" --simulate --no-install-recommends install "$@") ||
        die "apt cannot find $*. Check the network and apt's sources"
    # LLVM is large, and serves only PostgreSQL's JIT, which the tests turn off.
    read -ra libraries <<<"$(awk '$1 == "Inst" && $2 ~ /^lib/ && $3 !~ /^\[/ && $2 !~ /^lib(llvm|z3)|perl/ {
        printf "%s ", $2 }' <<<"$plan")"
    mkdir -p "$folder/archives"
    (cd "$folder/archives" && apt-get "${apt_options[@]}" download "$@" "${libraries[@]}" >&2) ||
        die "cannot download $*. Check the network and apt's sources"
    for archive in "$folder"/archives/*.deb; do dpkg -x "$archive" "$folder/root"; done
    rm -r "$folder/archives"
}

# wrap FOLDER PROGRAM...: puts a script in FOLDER/bin for each program, which runs it with the unpacked libraries.
wrap() {
    local folder=$1 program libraries
    shift
    libraries=$folder/root/usr/lib/$(uname -m)-linux-gnu:$folder/root/lib/$(uname -m)-linux-gnu
    mkdir -p "$folder/bin"
    for program; do
        printf '#!/bin/bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$libraries" "$program" >"$folder/bin/${program##*/}"
        chmod +x "$folder/bin/${program##*/}"
    done
}

# cached NAME COMMAND...: runs COMMAND... FOLDER to fill the cache's folder NAME, unless an earlier run finished that.
cached() {
    local folder=$cache/$1 mask
    shift
    [[ ! -e $folder/complete ]] || return 0
    mask=$(umask)
    umask 022
    mkdir -p "$cache"
    {
        flock 9
        if [[ ! -e $folder/complete ]]; then
            rm -rf "$folder"
            "$@" "$folder"
            touch "$folder/complete"
        fi
    } 9>"$cache/lock"
    umask "$mask"
}

# fetch_program PROGRAM VARIABLE PACKAGE... FOLDER
fetch_program() {
    local folder=${*: -1}
    update_lists "$1" "$2"
    unpack "$folder" "${@:3:$#-3}"
    wrap "$folder" "$folder/root/usr/bin/$1"
}

# find_program PROGRAM VARIABLE PACKAGE...
find_program() {
    local path=${!2:-$(command -v "$1" || true)}
    if [[ -z $path ]]; then
        cached "$1" fetch_program "$@"
        path=$cache/$1/bin/$1
    fi
    path=$(command -v "$path") || die "$2 names no program: ${!2}"
    export "$2=$(realpath -s "$path")"
}

find_etcd() { find_program etcd METASRV_TEST_ETCD etcd-server; }
find_shellcheck() { find_program shellcheck METASRV_TEST_SHELLCHECK shellcheck; }

# Debian 12 has promtool inside its prometheus package, and later releases have it apart.
fetch_promtool() {
    local package=promtool
    update_lists promtool METASRV_TEST_PROMTOOL
    [[ -n $(apt-cache "${apt_options[@]}" madison promtool 2>/dev/null) ]] || package=prometheus
    fetch_program promtool METASRV_TEST_PROMTOOL "$package" "$1"
}

find_promtool() {
    [[ -n ${METASRV_TEST_PROMTOOL:-} ]] || command -v promtool >/dev/null || cached promtool fetch_promtool
    find_program promtool METASRV_TEST_PROMTOOL
}

find_chdb() {
    if [[ -z ${METASRV_TEST_CHDB:-} ]] && ! command -v chdb >/dev/null; then
        python_env chdb chdb==4.5.1 chdb-core==26.11.1
        METASRV_TEST_CHDB=$python_env/bin/chdb
    fi
    find_program chdb METASRV_TEST_CHDB
}

# Debian ships protoc's include files apart, so a protoc that is installed may still be of no use.
protoc_has_includes() { protoc --descriptor_set_out=/dev/null google/protobuf/descriptor.proto 2>/dev/null; }

find_protoc() {
    if [[ -z ${PROTOC:-} ]] && ! protoc_has_includes; then
        cached protoc fetch_program protoc PROTOC protobuf-compiler libprotobuf-dev
        PROTOC=$cache/protoc/bin/protoc
        export PROTOC_INCLUDE=$cache/protoc/root/usr/include
    fi
    find_program protoc PROTOC
}

fetch_postgres() {
    local version=15
    update_lists PostgreSQL METASRV_TEST_POSTGRES
    if [[ -z $(apt-cache "${apt_options[@]}" madison "postgresql-$version") ]]; then
        version=$(apt-cache "${apt_options[@]}" -q=0 depends postgresql | sed -n 's/.*Depends: postgresql-\([0-9]\+\)$/\1/p')
        [[ -n $version ]] || die "apt offers no PostgreSQL. Set METASRV_TEST_POSTGRES to the bin folder of one"
        say "this distribution has no PostgreSQL 15; using its PostgreSQL $version"
    fi
    unpack "$1" "postgresql-$version" "postgresql-client-$version"
    wrap "$1" "$1/root/usr/lib/postgresql/$version"/bin/*
}

find_postgres() {
    local folder initdb
    if [[ -z ${METASRV_TEST_POSTGRES:-} ]]; then
        initdb=$(realpath -e "$(command -v initdb)" 2>/dev/null || true)
        for folder in /usr/lib/postgresql/{15,1[6-9],[2-9][0-9]}/bin "${initdb%/*}"; do
            if [[ -x $folder/initdb && -x $folder/psql ]]; then
                export METASRV_TEST_POSTGRES=$folder
                return
            fi
        done
        cached postgres fetch_postgres
        METASRV_TEST_POSTGRES=$cache/postgres/bin
    fi
    [[ -x $METASRV_TEST_POSTGRES/initdb ]] || die "METASRV_TEST_POSTGRES names a folder without initdb"
    METASRV_TEST_POSTGRES=$(realpath "$METASRV_TEST_POSTGRES")
    export METASRV_TEST_POSTGRES
}

# Debian puts it in sbin.
fetch_pgbouncer() {
    update_lists PgBouncer METASRV_TEST_PGBOUNCER
    unpack "$1" pgbouncer
    wrap "$1" "$1/root/usr/sbin/pgbouncer"
}

find_pgbouncer() {
    [[ -n ${METASRV_TEST_PGBOUNCER:-} ]] || command -v pgbouncer >/dev/null || cached pgbouncer fetch_pgbouncer
    find_program pgbouncer METASRV_TEST_PGBOUNCER
}

# fetch_conda CLIENT PACKAGE FOLDER
fetch_conda() {
    say "fetching $2 into $3"
    "$1" create --quiet --yes --prefix "$3" --override-channels --channel conda-forge "$2" >&2 ||
        die "cannot fetch $2 with $1. Install it, and put it on PATH"
}

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

# find_conda PROGRAM VARIABLE PACKAGE: for what Debian lacks. Without a conda client, the variable stays unset.
find_conda() {
    local conda
    if [[ -z ${!2:-} ]] && ! command -v "$1" >/dev/null; then
        if [[ ! -e $cache/$1/complete ]]; then
            conda=$(conda_client) || return 0
            cached "$1" fetch_conda "$conda" "$3"
        fi
        export "$2=$cache/$1/bin/$1"
    fi
    find_program "$1" "$2"
}

find_grpcurl() { find_conda grpcurl METASRV_TEST_GRPCURL grpcurl; }
find_helm() { find_conda helm METASRV_TEST_HELM kubernetes-helm; }
find_compose() { find_conda docker-compose METASRV_TEST_COMPOSE docker-compose; }

# The newest PostgreSQL that is supported. Without a conda client, the variable may stay unset.
find_newest_postgres() {
    local version=18 conda
    local folder=${METASRV_TEST_NEWEST_POSTGRES:-/usr/lib/postgresql/$version/bin}
    if [[ -z ${METASRV_TEST_NEWEST_POSTGRES:-} && ! -x $folder/initdb ]]; then
        if [[ ! -e $cache/postgres-$version/complete ]]; then
            conda=$(conda_client) || return 0
            cached "postgres-$version" fetch_conda "$conda" "postgresql=$version"
        fi
        folder=$cache/postgres-$version/bin
    fi
    [[ -x $folder/initdb ]] || die "METASRV_TEST_NEWEST_POSTGRES names a folder without initdb"
    METASRV_TEST_NEWEST_POSTGRES=$(realpath "$folder")
    export METASRV_TEST_NEWEST_POSTGRES
}

# fetch_python PIP_ARGUMENT... FOLDER
fetch_python() {
    local folder=${*: -1}
    say "fetching Python packages into $folder"
    python3 -m venv "$folder" >&2 || die "cannot make a Python environment. Install python3 and python3-venv"
    "$folder/bin/pip" install --quiet --disable-pip-version-check "${@:1:$#-1}" >&2 ||
        die "cannot fetch ${*:1:$#-1} with pip. Check the network"
}

# python_env NAME REQUIREMENT...: sets python_env to a virtual environment with these packages.
python_env() {
    local name
    name=python-$1-$(cksum <<<"$* $(python3 --version 2>&1)" | cut -d' ' -f1)
    cached "$name" fetch_python "${@:2}"
    python_env=$cache/$name
}

# The Python of the examples, which also has their linter and type checker, and the Kubernetes schemas.
find_python() {
    local requirements
    if [[ -z ${METASRV_TEST_PYTHON:-} ]]; then
        mapfile -t requirements < <(grep -v '^#' "$(dirname "${BASH_SOURCE[0]}")/../python/requirements-dev.txt")
        python_env examples "${requirements[@]}" kubernetes-validate==1.37.0
        METASRV_TEST_PYTHON=$python_env/bin/python
    fi
    export METASRV_TEST_PYTHON
}

# Debian's headless build needs few libraries. The browser does not start on a machine without any font.
fetch_chromium() {
    update_lists Chromium METASRV_TEST_CHROMIUM
    unpack "$1" chromium-headless-shell chromium-common fonts-dejavu-core
    wrap "$1" "$1/root/usr/lib/chromium/chromium-headless-shell"
    # libpulse looks for its other half at an absolute path.
    find "$1/root" -name 'libpulsecommon-*.so' -execdir mv {} .. ';'
    echo "<fontconfig><dir>$1/root/usr/share/fonts</dir><cachedir>$1/fonts</cachedir></fontconfig>" >"$1/fonts.conf"
    sed -i "1a export FONTCONFIG_FILE=\"\${0%/bin/*}/fonts.conf\"" "$1/bin/chromium-headless-shell"
}

find_chromium() {
    : "${METASRV_TEST_CHROMIUM:=$(command -v chromium-headless-shell || command -v chromium || command -v google-chrome)}"
    if [[ -z $METASRV_TEST_CHROMIUM ]]; then
        cached chromium fetch_chromium
        METASRV_TEST_CHROMIUM=$cache/chromium/bin/chromium-headless-shell
    fi
    find_program chromium METASRV_TEST_CHROMIUM
}

# fetch_npm PACKAGE... FOLDER
fetch_npm() {
    local folder=${*: -1} packages=("${@:1:$#-1}")
    command -v npm >/dev/null || die "npm is needed to fetch ${packages[*]}. Install Node.js"
    say "fetching ${packages[*]} into $folder"
    mkdir -p "$folder"
    npm install --prefix "$folder" --silent --no-audit --no-fund --ignore-scripts "${packages[@]}" >&2 ||
        die "cannot fetch ${packages[*]} with npm. Check the network"
}

# The console's type checker and linter. Their versions are fixed, since each release finds new faults.
find_console_checkers() {
    local typescript=7.1.2 biome=2.6.11
    local name=typescript-$typescript-biome-$biome
    cached "$name" fetch_npm "typescript@$typescript" "@biomejs/biome@$biome"
    export METASRV_TEST_TSC=$cache/$name/node_modules/.bin/tsc METASRV_TEST_BIOME=$cache/$name/node_modules/.bin/biome
}

fetch_zabbix_schema() {
    update_lists "Zabbix's schema" METASRV_TEST_SCHEMA
    say "fetching zabbix-server-pgsql into $1"
    mkdir -p "$1"
    (cd "$1" && apt-get "${apt_options[@]}" download zabbix-server-pgsql >&2) ||
        die "cannot download zabbix-server-pgsql. Set METASRV_TEST_SCHEMA to a schema file"
    dpkg --fsys-tarfile "$1"/*.deb | tar -xO ./usr/share/zabbix-server-pgsql/schema.sql.gz | gunzip >"$1/schema.sql"
}

find_zabbix_schema() {
    [[ -n ${METASRV_TEST_SCHEMA:-} ]] || cached zabbix fetch_zabbix_schema
    export METASRV_TEST_SCHEMA=${METASRV_TEST_SCHEMA:-$cache/zabbix/schema.sql}
}

# The last release. The fixtures are recorded with it, and the upgrade test starts from it.
release_commit=945290ec3cd312b7526ecc75687737c4a4286632

# build_release REPOSITORY FOLDER
build_release() {
    git -C "$1" cat-file -e "$release_commit" ||
        die "git history lacks the last release, $release_commit. Fetch it, or set METASRV_TEST_RELEASE"
    say "building the last release into $2"
    mkdir -p "$2/source"
    git -C "$1" archive "$release_commit" | tar -xC "$2/source"
    env -C "$2/source" cargo build --locked --features etcd --bin metasrv --target-dir target >&2
    mv "$2/source/target/debug/metasrv" "$2"
    rm -r "$2/source"
}

# find_release REPOSITORY
find_release() {
    if [[ -z ${METASRV_TEST_RELEASE:-} ]]; then
        find_protoc
        cached "release-$release_commit" build_release "$1"
        METASRV_TEST_RELEASE=$cache/release-$release_commit/metasrv
    fi
    METASRV_TEST_RELEASE=$(realpath -e "$METASRV_TEST_RELEASE")
    export METASRV_TEST_RELEASE
}
