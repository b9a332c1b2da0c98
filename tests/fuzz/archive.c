/* The tree that a guest sends for `cp`. A line "MODE PATH CONTENT", with an octal mode, stands for an entry;
 * any other is raw bytes. Nothing beside the target may change, nor a repository inside it. */
#include "tests/fuzz/fuzz.h"

#include "daemon/workspace/transfer.h"
#include "proto/file.h"

#include <fcntl.h>
#include <ftw.h>
#include <sys/mman.h>
#include <unistd.h>

#define TARGET PROJECT "/target"

static void encode(Wire *wire, char *line, size_t length) {
    char *path, *content = NULL;
    unsigned long mode = strtoul(line, &path, 8);
    if (path == line || *path++ != ' ' || !(content = strchr(path, ' '))) {
        buf_add(&wire->output, line, fuzz_unescape(line, length));
        return;
    }
    *content++ = '\0';
    size_t size = fuzz_unescape(content, length - (size_t)(content - line));
    fuzz_unescape(path, strlen(path));
    sync_send(wire, (SyncHeader){.type = SYNC_PUT, .number = (uint32_t)mode, .size = size}, path);
    sync_send_bytes(wire, content, size);
}

static int check_entry(const char *path, const struct stat *status, UNUSED int type, struct FTW *place) {
    CHECK(S_ISDIR(status->st_mode) || S_ISREG(status->st_mode) || S_ISLNK(status->st_mode));
    CHECK(S_ISLNK(status->st_mode) || !(status->st_mode & (S_ISUID | S_ISGID | S_IWOTH)));
    CHECK(strcasecmp(path + place->base, ".git") != 0 && strcasecmp(path + place->base, ".agentbox") != 0);
    return 0;
}

static size_t entries_in(const char *folder) {
    AUTO_STRV Strv names = {0};
    CHECK(dir_list(folder, &names, NULL) == 0);
    return names.count;
}

static void run(char *input, size_t length) {
    CHECK(dir_make(TARGET, 0700, NULL) == 0 && dir_make(PROJECT "/beside", 0700, NULL) == 0);
    CHECK(file_write(PROJECT "/beside/file", "kept", 4, 0600, NULL) == 0);
    AUTO_CLOSE int stream = memfd_create("guest", 0), nowhere = open("/dev/null", O_WRONLY);
    AUTO_WIRE Wire guest = wire_new(-1, stream, 0), wire = wire_new(stream, nowhere, 0);
    size_t size;
    for (char *rest = input, *line; (line = fuzz_part(&rest, input + length, '\n', &size));)
        encode(&guest, line, size);
    sync_send(&guest, (SyncHeader){.type = SYNC_RESULT}, "");
    CHECK(wire_flush(&guest) == 0 && lseek(stream, 0, SEEK_SET) == 0);

    AUTO_ERROR Error *error = NULL;
    CHECK(transfer_receive(&wire, &(Transfer){.host = TARGET, .box = "/source"}, &error) == 0 || error);

    AUTO_BUF Buf kept = {0};
    CHECK(entries_in(PROJECT) <= 2 && entries_in(PROJECT "/beside") == 1);
    CHECK(file_read(PROJECT "/beside/file", KIB, &kept, NULL) == 0 && streq(buf_text(&kept), "kept"));
    nftw(TARGET, check_entry, 16, FTW_PHYS);
    CHECK(tree_remove(PROJECT, NULL) == 0);
}

FUZZ_TARGET(archive_target) = {"archive", run};
