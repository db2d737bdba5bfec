# shellcheck shell=bash
# What both halves of the comparison use: tools/stages/compat, and tests/guest/released.sh.
# Set $compat to the folder that tests/compat/build made. A side is `released` or `today`.
: "${compat:?}"

# on SIDE PROGRAM [ARG...]: runs one of bin/ on that side's library.
on() { LD_LIBRARY_PATH=$compat/$1/lib${DRIVERS:+:$DRIVERS} "$compat/bin/$2" "${@:3}"; }

# keeps FUNCTION [ARG...]: each line that `FUNCTION released` prints, `FUNCTION today` prints too,
# unless tests/compat/exceptions has it.
keeps() {
	local released today lost
	released=$("$1" released "${@:2}")
	today=$("$1" today "${@:2}")
	[ -n "$released" ] || { echo "$* printed nothing for the released side" && return 1; }
	lost=$(comm -23 <(sort -u <<<"$released") <(sort -u - tests/compat/exceptions <<<"$today"))
	if [ -n "$lost" ]; then
		printf '%s\n' "this was released, and is gone or changed:" "$lost"
		return 1
	fi
	echo "  $(sort -u <<<"$released" | wc -l) facts hold"
}

# json_fields SIDE ARG...: the path of each field that the command prints, and its type.
json_fields() {
	"$compat/$1/bin/pinfold" "${@:2}" --json | jq -r 'paths as $path | getpath($path) as $value
		| $path | map(if type == "number" then "[]" else ".\(.)" end) | add
		| ., (select($value != null) | "\(.): \($value | type)")'
}
