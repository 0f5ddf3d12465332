#include "cli/totals.h"

#include <sys/stat.h>

uint64_t fd_step_total(const fd_step_entry *entry) {
    return entry->summary.ending == FD_CUT ? entry->op_count : entry->summary.computed;
}

fd_totals fd_process_totals(const fd_process *process) {
    struct stat file;
    fd_totals totals = {.bytes = stat(process->path, &file) == 0 ? (uint64_t)file.st_size : 0};
    for (size_t i = 0; i < process->steps.count; i++) {
        const fd_step_entry *entry = &process->steps.items[i];
        totals.steps += entry->summary.ending == FD_STEPPED;
        totals.ops += fd_step_total(entry);
        totals.bytes += entry->segment && !entry->is_dropped ? entry->end - entry->start : 0;
        totals.unfingerprinted += entry->summary.unreadable;
    }
    return totals;
}

fd_totals fd_run_totals(const fd_run *run) {
    fd_totals totals = {0};
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_totals part = fd_process_totals(run->processes.items[i]);
        totals.steps = part.steps > totals.steps ? part.steps : totals.steps;
        totals.ops += part.ops;
        totals.unfingerprinted += part.unfingerprinted;
        totals.bytes += part.bytes;
    }
    return totals;
}

void fd_write_totals(fd_printer *printer, const fd_totals *totals) {
    static const char *const units[] = {"kB", "MB", "GB", "TB"};
    double size = (double)totals->bytes / 1000;
    size_t unit = 0;
    for (; size >= 1000 && unit + 1 < FD_COUNT(units); unit++) {
        size /= 1000;
    }
    fd_write_count(printer, FD_PLAIN, totals->steps, "step");
    fd_write(printer, FD_PLAIN, ", ");
    fd_write_count(printer, FD_PLAIN, totals->ops, "op");
    fd_write(printer, FD_PLAIN, ", %.*f %s", size < 10 ? 1 : 0, size, units[unit]);
    if (totals->unfingerprinted > 0) {
        fd_write(printer, FD_PLAIN, ", ");
        fd_write_count(printer, FD_YELLOW, totals->unfingerprinted, "tensor");
        fd_write(printer, FD_YELLOW, " not fingerprinted");
    }
}
