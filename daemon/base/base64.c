#include "daemon/base/base64.h"

#include <openssl/evp.h>

void base64_encode(const void *bytes, size_t length, Buf *text) {
    unsigned char *space = (unsigned char *)buf_reserve(text, length / 3 * 4 + 4);
    buf_commit(text, (size_t)EVP_EncodeBlock(space, bytes, (int)length));
}

int base64_decode(const char *text, Buf *bytes) {
    int length = (int)strlen(text), first = 0, last = 0;
    unsigned char *space = (unsigned char *)buf_reserve(bytes, (size_t)length);
    EVP_ENCODE_CTX *decoder = EVP_ENCODE_CTX_new();
    EVP_DecodeInit(decoder);
    /* OpenSSL takes a dash for the end of a PEM block, and would drop what follows. */
    bool valid = !strchr(text, '-') &&
                 EVP_DecodeUpdate(decoder, space, &first, (const unsigned char *)text, length) >= 0 &&
                 EVP_DecodeFinal(decoder, space + first, &last) >= 0;
    EVP_ENCODE_CTX_free(decoder);
    buf_commit(bytes, valid ? (size_t)first + (size_t)last : 0);
    return valid ? 0 : -1;
}
