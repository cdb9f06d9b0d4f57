# shellcheck shell=bash
# Rehearses OrbStack through its stand-in, on a host like a Mac: the run is not sealed, the user has
# uid 501, and the LAN has a device. Nothing here measures real OrbStack.

: "${work:?}"
DEVICE=192.168.1.50

prepare() {
    new_home
    copy_image_to "$work/home"
    cp conformance/orb/{orb,vm.py,forward.py} "$work/home/bin"
}

# install_orbstack VERSION [UNROUTABLE_ADDRESS...]
install_orbstack() {
    jq -n --arg image "/mnt/user/.cache/lever/images/${IMAGE##*/}" --args \
        '{version: $ARGS.positional[0], unroutable: $ARGS.positional[1:], $image, lever: "/mnt/user/bin/lever"}' "$@" >"$work/home/orb.json"
}

rehearse() {
    private_etc
    add_user 501 20
    connect_to_lan
    # The vpn address is the Mac's own address on the network of OrbStack's machines.
    set_addresses wifi=192.168.1.23/24 wifi=2001:db8:1::23/64 vpn=192.168.139.3/23
    ip -netns lan address add $DEVICE/24 dev wifi
    # The device accepts connections and sends nothing, like a printer.
    ip netns exec lan python3 -c "import socket, time; s = socket.create_server(('$DEVICE', 9100), backlog=999); time.sleep(99999)" &
    local measure=(as_user lever acceptance --backend orbstack --lan-target "$DEVICE:9100")

    install_orbstack 2.2.4 $DEVICE
    as_user lever init shop --backend orbstack >/dev/null
    expect_exit 1 as_user lever doctor shop
    as_user sh -ec "$(grep -o 'orb config set .* false' "$work/printed")"
    expect_exit 0 as_user lever doctor shop

    expect_exit 0 "${measure[@]}" --quick --out before
    expect_measured "$work/home/before/result.json"
    expect_json "$work/home/before/result.json" '.subject.stand_in and
        any(.results[]; .scenario == "hypervisor" and .verdict == "limit" and (.reason | test("share one kernel")))'
    [[ $SCOPE != gate ]] || return 0

    # The next version routes to the device.
    install_orbstack 2.2.5
    expect_exit 0 as_user lever backends
    expect_text "lever acceptance --backend orbstack --lan-target $DEVICE:9100"
    expect_exit 0 "${measure[@]}" --all --out after
    expect_text "blocked -> reached lan-target (open), device: guest tcp lan-target/ipv4"
    expect_measured "$work/home/after/result.json"
    expect_exit 0 as_user lever matrix --format json >/dev/null
    expect_json "$work/printed" '.not_measured | index("orbstack")'
    [[ ! -e $work/home/orb-refused.log ]] || fail "$(cat "$work/home/orb-refused.log")"
}
