# shellcheck shell=bash
# What `cluster` and `scenario` share. Sourced from this folder.

die() {
    echo "$*" >&2
    exit 2
}

command -v docker >/dev/null || die "Docker is needed."
if docker compose version >/dev/null 2>&1; then tool=(docker compose); else tool=(docker-compose); fi
command -v "${tool[0]}" >/dev/null || die "Docker Compose is needed."

project=${COMPOSE_PROJECT_NAME:-keyway}
# shellcheck disable=SC2034 # for the scripts that source this
proxies=(--url postgres://proxy1:6432/keyway --url postgres://proxy2:6432/keyway)
mkdir -p reports
grep -qs '^KEYWAY_PASSWORD=' .env ||
    (umask 077 && echo "KEYWAY_PASSWORD=$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')" >>.env)

compose() { "${tool[@]}" --project-name "$project" --file compose.yaml "$@"; }

container() { compose --profile spare ps -a -q "$1"; }

build() { [[ ${KEYWAY_SKIP_BUILD:-} ]] || compose --profile tools build proxy1 tools; }

# Starts services, and returns once they are healthy.
start() {
    local service id deadline=$((SECONDS + 120))
    compose --profile spare up --detach --no-deps "$@"
    for service; do
        id=$(container "$service")
        until [[ $(docker inspect --format '{{.State.Health.Status}}' "$id") == healthy ]]; do
            ((SECONDS < deadline)) || die "$service is not healthy:"$'\n'"$(docker logs --tail 20 "$id" 2>&1)"
            sleep 0.5
        done
    done
}

# As the caller, who then owns the reports.
keyway() { compose --profile tools run --rm --no-deps -T --user "$(id -u):$(id -g)" tools "$@"; }

remove() { compose --profile spare --profile tools down --remove-orphans "$@"; }
