/* The box's git. Whatever it prints is the word of a hostile guest. */
#include "daemon/workspace/repo.h"

#include <errno.h>

#define MAX_GIT_OUTPUT (16 * MIB)

enum { GIT_SILENCE_MS = 15 * 60 * 1000 };

static int run_in_box(Workspace *workspace, const char *folder, const char *const *arguments,
                      const Buf *input, Buf *output, int fd, Error **error) {
    AUTO_BUF Buf body = {0};
    for (const char *const *word = arguments; *word; word++)
        buf_add(&body, *word, strlen(*word) + 1);
    buf_add(&body, "", 1);
    if (input)
        buf_add(&body, input->data, input->length);
    Wire *wire = &workspace->wire;
    sync_send(wire, (SyncHeader){.type = SYNC_GIT}, folder);
    sync_send_bytes(wire, body.data, body.length);
    peer_ask(workspace, 0);
    SyncHeader header;
    int patience = wire->timeout_ms;
    wire->timeout_ms = GIT_SILENCE_MS;
    if (!peer_answer(workspace, SYNC_DATA, &header, error))
        return -1;
    if ((output    ? reader_to_buf(&wire->body, MAX_GIT_OUTPUT, output)
         : fd >= 0 ? reader_to_fd(&wire->body, fd)
                   : 0) < 0)
        return error_errno(error, "cannot take the output of `git %s` from the box", arguments[0]);
    AUTO_FREE char *said = xstrdup(peer_answer(workspace, SYNC_RESULT, &header, error));
    wire->timeout_ms = patience;
    if (!said || peer_finish(workspace, error) < 0)
        return -1;
    if (header.number)
        error_set(error, "`git %s` failed in the box: %.*s", arguments[0], (int)strcspn(said, "\n"), said);
    return (int)SMALLER(header.number, 255);
}

int box_git(Workspace *workspace, const char *folder, const char *const *arguments, const Buf *input,
            Buf *output, Error **error) {
    if (output)
        buf_clear(output);
    return run_in_box(workspace, folder, arguments, input, output, -1, error);
}

int box_git_to_fd(Workspace *workspace, const char *folder, const char *const *arguments, const Buf *input,
                  int fd, Error **error) {
    return run_in_box(workspace, folder, arguments, input, NULL, fd, error);
}

int box_refs(Workspace *workspace, const char *folder, PathMap *refs, Error **error) {
    AUTO_FREE char *path = tree_join(folder, ".git/HEAD");
    AUTO_BUF Buf head = {0};
    SyncHeader data;
    sync_send(&workspace->wire, (SyncHeader){.type = SYNC_GET}, path);
    peer_ask(workspace, 0);
    if (!peer_answer(workspace, SYNC_DATA, &data, error))
        return -1;
    reader_to_buf(&workspace->wire.body, 4 * KIB, &head);
    if (peer_finish(workspace, error) < 0)
        return -1;
    /* HEAD is the last file of a copy, so without it there is nothing to keep. */
    if (data.number == ENOENT || (!data.number && !head.length))
        return 0;
    if (!refs)
        return 1;
    AUTO_BUF Buf text = {0};
    AUTO_ERROR Error *cause = NULL;
    int status = box_git(workspace, folder, ARGV("for-each-ref", REFS_FORMAT), NULL, &text, &cause);
    if (status == 126 || status == 127)
        return 0;
    if (status != 0)
        return error_move(error, &cause);
    refs_parse(refs, text.data);
    /* Where .git is a file, as in a submodule that the box has set up, only git finds HEAD. */
    if (data.number == ENOTDIR &&
        (box_git(workspace, folder, ARGV("rev-parse", "HEAD", "--symbolic-full-name", "HEAD"), NULL, &head,
                 NULL) != 0 ||
         !str_ends(buf_text(&head), "\nHEAD\n")))
        buf_clear(&head);
    AUTO_FREE char *line = xstrndup(buf_text(&head), strcspn(buf_text(&head), "\n"));
    refs_set(refs, "HEAD", line);
    return 1;
}
