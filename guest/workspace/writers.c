#include "guest/workspace/writers.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>

enum { MAX_THREADS = 4, BUNDLE_FILES = 64, MAX_WAITING = 16 };

typedef struct Put {
    SyncHeader header; /* the request, and then its answer */
    char *path;
    FileReader body;
    size_t place; /* in the results */
} Put;

/* Files that came one after the other, and so mostly share a folder. */
typedef struct Bundle {
    List node;
    Put *puts;
    size_t count;
} Bundle;

struct Writers {
    int root;
    pthread_t threads[MAX_THREADS];
    size_t thread_count;
    Bundle *filling;

    pthread_mutex_t lock;
    pthread_cond_t work, room;
    List waiting, taken;
    size_t waiting_count;
    bool ending;
};

static void carry_out(Tree *tree, Put *put) {
    SyncHeader answer = {.type = SYNC_RESULT};
    if (sync_apply(&put->body.reader, &put->header, tree, put->path, &answer.state) < 0)
        answer.number = (uint32_t)errno;
    put->header = answer;
    file_reader_close(&put->body);
    free(put->path);
}

static Bundle *take_bundle(Writers *writers) {
    pthread_mutex_lock(&writers->lock);
    while (!writers->waiting_count && !writers->ending)
        pthread_cond_wait(&writers->work, &writers->lock);
    List *node = list_first(&writers->waiting);
    if (node) {
        list_remove(node);
        list_append(&writers->taken, node);
        if (--writers->waiting_count == MAX_WAITING / 2)
            pthread_cond_signal(&writers->room);
    }
    pthread_mutex_unlock(&writers->lock);
    return node ? CONTAINER(node, Bundle, node) : NULL;
}

static void *write_bundles(void *argument) {
    Writers *writers = argument;
    Tree tree = {.root = writers->root, .parent = -1};
    for (Bundle *bundle; (bundle = take_bundle(writers));)
        for (size_t i = 0; i < bundle->count; i++)
            carry_out(&tree, &bundle->puts[i]);
    tree_forget(&tree);
    return NULL;
}

Writers *writers_start(const Tree *tree) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof(cores), &cores) < 0 || CPU_COUNT(&cores) < 2)
        return NULL;
    AUTO_FREE Writers *writers = xalloc(sizeof(Writers));
    *writers = (Writers){.root = tree->root,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .work = PTHREAD_COND_INITIALIZER,
                         .room = PTHREAD_COND_INITIALIZER};
    while (writers->thread_count < (size_t)SMALLER(CPU_COUNT(&cores), MAX_THREADS) &&
           pthread_create(&writers->threads[writers->thread_count], NULL, write_bundles, writers) == 0)
        writers->thread_count++;
    return writers->thread_count ? TAKE(writers) : NULL;
}

void writers_dispatch(Writers *writers) {
    Bundle *bundle = TAKE(writers->filling);
    if (!bundle)
        return;
    bundle->puts = xrealloc(bundle->puts, bundle->count * sizeof(Put));
    pthread_mutex_lock(&writers->lock);
    while (writers->waiting_count == MAX_WAITING)
        pthread_cond_wait(&writers->room, &writers->lock);
    list_append(&writers->waiting, &bundle->node);
    writers->waiting_count++;
    pthread_cond_signal(&writers->work);
    pthread_mutex_unlock(&writers->lock);
}

void writers_add(Writers *writers, Wire *wire, const SyncHeader *request, const char *path, Buf *results) {
    AUTO_BUF Buf body = {0};
    int failure = reader_to_buf(&wire->body, TREE_CHUNK, &body) < 0 ? errno : 0;
    size_t place = results->length;
    sync_encode(results, (SyncHeader){.type = SYNC_RESULT, .number = (uint32_t)failure}, "");
    if (failure)
        return;
    if (!writers->filling) {
        writers->filling = xalloc(sizeof(Bundle));
        writers->filling->puts = xrealloc(NULL, BUNDLE_FILES * sizeof(Put));
    }
    Bundle *bundle = writers->filling;
    bundle->puts[bundle->count++] =
        (Put){*request, xstrdup(path), file_reader_bytes(TAKE(body.base), body.length), place};
    if (bundle->count == BUNDLE_FILES)
        writers_dispatch(writers);
}

void writers_finish(Writers *writers, Buf *results) {
    if (!writers)
        return;
    writers_dispatch(writers);
    pthread_mutex_lock(&writers->lock);
    writers->ending = true;
    pthread_cond_broadcast(&writers->work);
    pthread_mutex_unlock(&writers->lock);
    for (size_t i = 0; i < writers->thread_count; i++)
        pthread_join(writers->threads[i], NULL);
    LIST_FOREACH (node, &writers->taken) {
        Bundle *bundle = CONTAINER(node, Bundle, node);
        for (size_t i = 0; i < bundle->count; i++)
            memcpy(results->data + bundle->puts[i].place, &bundle->puts[i].header, sizeof(SyncHeader));
        list_remove(node);
        free(bundle->puts);
        free(bundle);
    }
    free(writers);
}
