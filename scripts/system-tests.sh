#!/usr/bin/env bash
# Runs every system test program, and prints each one's output as it ends.
# A lab with three CPUs needs the machine to itself, so most programs get one CPU and share it.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# These find what goes wrong between CPUs.
ALONE='/(demo|microreboots)-[0-9a-f]+$'
# These start first, so that no lab is left running by itself at the end.
LONGEST='/(toolstack|storage|network|guests|hvm|audit|tenants)-[0-9a-f]+$'
# Slow variants of what other tests cover, which only `make soak` has the time for.
export SOAK_ONLY='a_verifier_and_postmark_survive_slow_rollbacks_on_virtio
    guests_come_and_go_while_netback_restarts
    guests_and_disks_come_and_go_while_blkback_restarts
    an_upgrade_and_a_failed_upgrade_keep_a_download_alive
    debian_runs_on_emulated_devices_alone_and_shows_its_screen
    debian_boots_from_its_own_disk_with_the_kernel_that_it_has_chosen
    a_pvh_guest_boots_each_kind_of_menu_from_its_first_disk
    the_lab_boots_again_and_again_without_a_fault
    no_domain_crashes_when_qemu_is_stopped_and_continued
    the_same_image_boots_with_a_bios
    a_tenant_changes_the_group_of_a_shared_backend_once_a_minute
    sata_and_scsi_disks_keep_their_data_through_a_rollback
    a_guest_runs_and_its_blkback_restarts_behind_amds_iommu
    a_hardware_error_halts_the_boot_with_its_cause_on_the_screen
    the_screen_names_a_driver_vm_that_cannot_start_and_is_spared_the_rest_of_the_log
    a_host_with_no_database_never_runs_out_of_ring
    linux_gets_its_devices_when_others_have_drained_the_common_pool
    a_linux_vm_serves_again_after_each_rollback_on_vt_x
    the_builder_builds_guests_that_run_on_vt_x
    bochs_withholds_interrupts_from_stock_xen_too'
SOAK_PROGRAMS='/(dense|random|soak)-[0-9a-f]+$'
if [ "${XOAR_SOAK:-}" = 1 ]; then
    ALONE=.
    SOAK_ONLY=
    SOAK_PROGRAMS='^$'
fi

run() {
    local name log test options=(--test-threads=1) status=0 start=$SECONDS
    for test in $SOAK_ONLY; do options+=(--skip "$test"); done
    name=$(basename "${1%-*}")
    log=$LOGS/$name.log
    "$1" "${options[@]}" >"$log" 2>&1 || status=1
    echo "==> $name, in $((SECONDS - start)) s" | cat - "$log"
    return "$status"
}
export -f run

# run_all LABS: runs the programs named on standard input, LABS at a time.
run_all() { xargs --no-run-if-empty --delimiter '\n' --max-args 1 --max-procs "$1" bash -c 'run "$@"' -; }

cd "$ROOT/tests/system"
export LOGS=$ROOT/out/test-logs
mkdir -p "$LOGS"
programs=$(cargo test --locked --no-run --message-format json-render-diagnostics | executables)
[ -n "$programs" ] || die "found no system tests"
programs=$(grep -Ev "$SOAK_PROGRAMS" <<<"$programs")
programs=$(grep -E "$LONGEST" <<<"$programs" && grep -Ev "$LONGEST" <<<"$programs")

status=0
{ grep -Ev "$ALONE" <<<"$programs" || true; } | XOAR_LAB_CPUS=1 run_all "$((JOBS < 3 ? JOBS : 3))" || status=1
grep -E "$ALONE" <<<"$programs" | run_all 1 || status=1
[ "$status" = 0 ] || die "system tests failed; their hosts' logs are in $LOGS"
