// The pool's files, by the rules of directory.py.

#include "kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { OPEN_FLAGS = O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC };

// A path that is too long comes out empty, and so names no file.
static const char *path_of(const struct directory *directory, const char *name, char path[PATH_MAX]) {
    size_t length = strlen(name) + 1;
    if (directory->root_length + length > PATH_MAX)
        return "";
    memcpy(path, directory->root, directory->root_length);
    memcpy(path + directory->root_length, name, length);
    return path;
}

static bool trusts(const struct directory *directory, const struct stat *status) {
    if (!S_ISREG(status->st_mode) || status->st_mode & S_IWOTH)
        return false;
    if (directory->group < 0)
        return status->st_uid == directory->user && !(status->st_mode & S_IWGRP);
    return status->st_gid == directory->group && status->st_mode & S_IWGRP;
}

bool is_allocated(const struct stat *status, size_t size) {
    return (size_t)status->st_size == size && status->st_blocks * 512 >= status->st_size;
}

void close_locked(int fd) {
    flock(fd, LOCK_UN); // A mapping made from this descriptor would keep the lock.
    close(fd);
}

// Keep a descriptor if it can be locked, and is then a trusted file that has a name and all of its pages.
static int locked(const struct directory *directory, int fd, int operation, size_t size, struct stat *status) {
    if (fd < 0)
        return -1;
    bool is_locked = !flock(fd, operation | LOCK_NB) && !fstat(fd, status);
    if (is_locked && trusts(directory, status) && status->st_nlink && is_allocated(status, size))
        return fd;
    int error = is_locked ? EINVAL : errno;
    close_locked(fd);
    errno = error;
    return -1;
}

int open_locked(const struct directory *directory, const char *name, bool is_shared, size_t size, struct stat *status) {
    char path[PATH_MAX];
    int fd = open(path_of(directory, name, path), OPEN_FLAGS);
    return locked(directory, fd, is_shared ? LOCK_SH : LOCK_EX, size, status);
}

int create_slot(const struct directory *directory, const char *name, struct stat *status) {
    // Another user must never meet the file before its mode is set, so a group's file starts as a draft.
    bool is_private = directory->group < 0;
    char draft[sizeof "draft." + 16], path[PATH_MAX];
    unsigned long long number = 0;
    if (!is_private && getentropy(&number, sizeof number))
        return -1;
    snprintf(draft, sizeof draft, "draft.%016llx", number);
    int fd = open(path_of(directory, is_private ? name : draft, path), OPEN_FLAGS | O_CREAT | O_EXCL, 0600);
    if (fd < 0)
        return -1;
    bool is_named = is_private ? !fchmod(fd, 0600)
                               : !fchown(fd, -1, directory->group) && !fchmod(fd, 0660) &&
                                     link_name(directory, draft, name);
    if (!is_private)
        unlink_name(directory, draft);
    if (is_named)
        return locked(directory, fd, LOCK_EX, 0, status);
    close(fd);
    errno = EINVAL;
    return -1;
}

bool status_of(const struct directory *directory, const char *name, struct stat *status) {
    char path[PATH_MAX];
    return !lstat(path_of(directory, name, path), status);
}

bool unlink_name(const struct directory *directory, const char *name) {
    char path[PATH_MAX];
    return !unlink(path_of(directory, name, path)) || errno == ENOENT;
}

bool unlink_own(const struct directory *directory, const char *name, int fd) {
    struct stat own, named;
    if (fstat(fd, &own))
        return false;
    if (!status_of(directory, name, &named))
        return errno == ENOENT;
    bool is_own = named.st_ino == own.st_ino || (named.st_nlink == 1 && trusts(directory, &named));
    return !is_own || unlink_name(directory, name);
}

bool link_name(const struct directory *directory, const char *source, const char *name) {
    char source_path[PATH_MAX], path[PATH_MAX];
    return !link(path_of(directory, source, source_path), path_of(directory, name, path));
}
