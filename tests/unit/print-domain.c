/* print-domain ARCHITECTURE FOLDER RECORD prints the domain of a box with that record, as the daemon writes
 * it. */
#include "daemon/base/paths.h"
#include "daemon/vm/private.h"

#include <stdio.h>

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    paths = (Paths){.home = argv[2], .state = argv[2], .run = argv[2], .owner = "owner"};
    AUTO_ERROR Error *error = NULL;
    AUTO_JSON Json *record = json_parse(argv[3], strlen(argv[3]), &error);
    Box box = {
        .id = "0123456789ab", .name = "default", .project = argv[2], .folder = argv[2], .record = record};
    AUTO_FREE char *xml = record ? domain_xml_for(&box, argv[1], &error) : NULL;
    fputs(xml ? xml : error->message, xml ? stdout : stderr);
    return !xml;
}
