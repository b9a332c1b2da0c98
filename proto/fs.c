#include "proto/fs.h"

void fs_message_add(Buf *out, Json *header, const Buf *content) {
    json_set_int(header, "length", (int64_t)content->length);
    buf_printf(out, "%s\n", json_text(header));
    buf_add(out, content->data, content->length);
}

int fs_message_take(Buf *input, Json **header, Buf *content, Error **error) {
    const char *end = memchr(buf_text(input), '\n', SMALLER(input->length, FS_MAX_HEADER));
    if (!end)
        return input->length < FS_MAX_HEADER ? 0 : error_set(error, "a header is too long");
    size_t start = (size_t)(end + 1 - input->data);
    AUTO_JSON Json *parsed = json_parse(input->data, start, error);
    int64_t length = json_int(parsed, "length", -1);
    if (length < 0 || length > (int64_t)FS_MAX_CONTENT)
        return error_set(error, "a message has no valid length");
    if (input->length - start < (size_t)length)
        return 0;
    buf_add(content, input->data + start, (size_t)length);
    buf_consume(input, start + (size_t)length);
    *header = TAKE(parsed);
    return 1;
}
