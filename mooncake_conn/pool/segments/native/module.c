// The kernel as a Python module. _native.pyi has the signatures, and each function's Python twin says what it does.
//
// Getting the GIL back from a busy thread takes 5 ms. So a batch of copies releases it once, and a lease's worth of
// short system calls does not release it at all.

#include <Python.h>

#include "kernel.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum { MIN_BYTES_WITHOUT_GIL = 256 << 10 };
enum { CALLS_BYTES = 32 << 10 }; // The system calls that read a block cost about as much as copying so many bytes.

static PyThreadState *release_gil_for(size_t num_bytes) {
    return num_bytes >= MIN_BYTES_WITHOUT_GIL ? PyEval_SaveThread() : NULL;
}

static void retake_gil(PyThreadState *thread) {
    if (thread)
        PyEval_RestoreThread(thread);
}

static bool fail(PyObject *kind, const char *message) {
    PyErr_SetString(kind, message);
    return false;
}

// Arguments.

static int parse_directory(PyObject *object, void *result) {
    struct directory *directory = result;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(object, "y#L", &directory->root, &length, &directory->group))
        return 0;
    directory->root_length = length;
    directory->user = geteuid();
    return 1;
}

// The rows' memory stays mapped for the call, since the caller holds the array.
static int parse_rows(PyObject *object, void *result) {
    struct rows *rows = result;
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_WRITABLE))
        return 0;
    *rows = (struct rows){view.buf, view.len / sizeof(struct row)};
    PyBuffer_Release(&view);
    bool is_table = rows->count >= 2 && !(rows->count & (rows->count - 1)) && !((uintptr_t)rows->each % 8);
    return is_table || fail(PyExc_ValueError, "These are not the rows of a table.");
}

// These three set an exception for a missing item or one of another type.
static const char *text_at(PyObject *list, Py_ssize_t index) {
    PyObject *item = PyList_GetItem(list, index);
    return item ? PyUnicode_AsUTF8AndSize(item, NULL) : NULL;
}

static bool integer_at(PyObject *list, Py_ssize_t index, Py_ssize_t *value) {
    PyObject *item = PyList_GetItem(list, index);
    *value = item ? PyNumber_AsSsize_t(item, PyExc_OverflowError) : -1;
    return *value != -1 || !PyErr_Occurred();
}

static bool hash_at(PyObject *list, Py_ssize_t index, struct block *block) {
    PyObject *item = PyList_GetItem(list, index);
    char *bytes;
    Py_ssize_t length;
    if (!item || PyBytes_AsStringAndSize(item, &bytes, &length))
        return false;
    if (length > MAX_HASH_BYTES)
        return fail(PyExc_ValueError, "A block hash has more than 32 bytes.");
    memcpy(block->hash, bytes, length);
    block->hash_bytes = length;
    return true;
}

// A block is one buffer, or a list or tuple of them.
static Py_ssize_t count_pieces(PyObject *block) {
    return PyList_Check(block) ? PyList_Size(block) : PyTuple_Check(block) ? PyTuple_Size(block) : 1;
}

static PyObject *piece_at(PyObject *block, Py_ssize_t index) {
    if (PyList_Check(block))
        return PyList_GetItem(block, index);
    return PyTuple_Check(block) ? PyTuple_GetItem(block, index) : block;
}

// Some blocks, whose buffers are held so that they can be copied without the GIL.
struct blocks {
    struct block *each;
    size_t count;
    size_t total_bytes;
    Py_buffer *views;
    struct piece *pieces;
    size_t num_views;
    size_t max_views;
};

static void release_blocks(struct blocks *blocks) {
    for (size_t i = 0; i < blocks->num_views; i++)
        PyBuffer_Release(&blocks->views[i]);
    PyMem_Free(blocks->each);
    PyMem_Free(blocks->views);
    PyMem_Free(blocks->pieces);
}

// Hold a buffer as the next piece, and add its bytes to `size`. With `has_rows` the piece is one row of it.
static bool hold_piece(struct blocks *blocks, PyObject *object, int flags, bool has_rows, size_t *size) {
    if (blocks->num_views == blocks->max_views)
        return fail(PyExc_ValueError, "A block's list of pieces changed meanwhile.");
    Py_buffer *view = &blocks->views[blocks->num_views];
    if (!object || PyObject_GetBuffer(object, view, flags))
        return false;
    struct piece *piece = &blocks->pieces[blocks->num_views++];
    if (view->ndim > MAX_AXES || (has_rows && (!view->ndim || !view->strides)))
        return fail(PyExc_ValueError, "An array has no rows, or too many axes.");
    *piece = (struct piece){.start = view->buf, .run_bytes = view->len, .num_runs = view->len > 0};
    if (view->len && view->ndim && view->strides) {
        piece->shape = view->shape + has_rows;
        piece->strides = view->strides + has_rows;
        piece->row_stride = has_rows ? view->strides[0] : 0;
        piece->run_bytes = view->itemsize;
        int axis = view->ndim - has_rows - 1;
        for (; axis >= 0 && (piece->shape[axis] == 1 || piece->strides[axis] == (ssize_t)piece->run_bytes); axis--)
            piece->run_bytes *= piece->shape[axis];
        piece->num_axes = axis + 1;
        for (; axis >= 0; axis--)
            piece->num_runs *= piece->shape[axis];
    }
    *size += piece->run_bytes * piece->num_runs;
    return true;
}

// `buffers` has the blocks if `rows` is None. Otherwise it has arrays, and `rows` has each block's row in them.
static bool hold_blocks(struct blocks *blocks, const uint8_t *namespace, Py_ssize_t namespace_bytes, PyObject *hashes,
                        PyObject *sizes, PyObject *buffers, PyObject *rows, int flags) {
    bool has_rows = rows != Py_None;
    Py_ssize_t num_buffers = PyList_Size(buffers);
    if (namespace_bytes != NAMESPACE_BYTES)
        return fail(PyExc_ValueError, "A namespace has 16 bytes.");
    for (Py_ssize_t i = 0; i < num_buffers; i++)
        blocks->max_views += has_rows ? 1 : count_pieces(PyList_GetItem(buffers, i));
    blocks->count = PyList_Size(hashes);
    blocks->each = PyMem_New(struct block, blocks->count);
    blocks->views = PyMem_New(Py_buffer, blocks->max_views);
    blocks->pieces = PyMem_New(struct piece, blocks->max_views);
    if (!blocks->each || !blocks->views || !blocks->pieces)
        return PyErr_NoMemory();

    size_t row_bytes = 0;
    size_t num_rows = SIZE_MAX;
    for (Py_ssize_t i = 0; has_rows && i < num_buffers; i++) {
        if (!hold_piece(blocks, PyList_GetItem(buffers, i), flags, true, &row_bytes))
            return false;
        num_rows = smaller(num_rows, blocks->views[i].shape[0]);
    }
    for (size_t i = 0; i < blocks->count; i++) {
        struct block *block = &blocks->each[i];
        *block = (struct block){.namespace = namespace, .size = row_bytes, .pieces = blocks->pieces};
        if (has_rows) {
            if (!integer_at(rows, i, &block->row))
                return false;
            if (block->row < 0 || (size_t)block->row >= num_rows)
                return fail(PyExc_IndexError, "A block's row is outside its arrays.");
        } else {
            PyObject *object = PyList_GetItem(buffers, i);
            if (!object)
                return false;
            block->pieces += blocks->num_views;
            for (Py_ssize_t piece = 0; piece < count_pieces(object); piece++) {
                if (!hold_piece(blocks, piece_at(object, piece), flags, false, &block->size))
                    return false;
            }
        }
        Py_ssize_t size;
        if (!hash_at(hashes, i, block) || !integer_at(sizes, i, &size))
            return false;
        if ((size_t)size != block->size)
            return fail(PyExc_ValueError, "A block's pieces do not add up to its size.");
        blocks->total_bytes += block->size;
    }
    return true;
}

// Copies.

static PyObject *checksum(PyObject *module, PyObject *arguments) {
    Py_buffer view;
    unsigned long long seed;
    if (!PyArg_ParseTuple(arguments, "y*K", &view, &seed))
        return NULL;
    PyThreadState *thread = release_gil_for(view.len);
    uint64_t digest = xxh3(view.buf, view.len, seed);
    retake_gil(thread);
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLongLong(digest);
}

// Return a block's bytes, or -1 unless each piece is a buffer of plain numbers.
static Py_ssize_t size_of(PyObject *block, int flags) {
    Py_ssize_t size = 0;
    for (Py_ssize_t i = 0; i < count_pieces(block); i++) {
        Py_buffer view;
        if (PyObject_GetBuffer(piece_at(block, i), &view, flags | PyBUF_FORMAT)) {
            PyErr_Clear();
            return -1;
        }
        bool is_plain = !(view.format && strchr(view.format, 'O')) && !__builtin_add_overflow(size, view.len, &size);
        PyBuffer_Release(&view);
        if (!is_plain)
            return -1;
    }
    return size;
}

static PyObject *measure(PyObject *module, PyObject *arguments) {
    PyObject *blocks;
    int is_writable;
    if (!PyArg_ParseTuple(arguments, "O!p", &PyList_Type, &blocks, &is_writable))
        return NULL;
    Py_ssize_t count = PyList_Size(blocks);
    PyObject *sizes = PyList_New(count);
    for (Py_ssize_t i = 0; sizes && i < count; i++) {
        PyObject *block = PyList_GetItem(blocks, i);
        int flags = is_writable ? PyBUF_STRIDED : PyBUF_STRIDED_RO;
        PyObject *size = block ? PyLong_FromSsize_t(size_of(block, flags)) : NULL;
        if (!size || PyList_SetItem(sizes, i, size))
            Py_CLEAR(sizes);
    }
    return sizes;
}

struct reading {
    struct directory directory;
    struct blocks blocks;
    int verify;
    Py_ssize_t max_mappings;
};

static bool read_one(void *context, size_t index) {
    struct reading *reading = context;
    return read_block(&reading->directory, &reading->blocks.each[index], reading->verify, reading->max_mappings);
}

static PyObject *read_blocks(PyObject *module, PyObject *arguments) {
    struct reading reading = {0};
    struct blocks *blocks = &reading.blocks;
    const uint8_t *namespace;
    Py_ssize_t namespace_bytes;
    PyObject *hashes, *sizes, *buffers, *rows, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "O&y#O!O!O!Opn", parse_directory, &reading.directory, &namespace,
                          &namespace_bytes, &PyList_Type, &hashes, &PyList_Type, &sizes, &PyList_Type, &buffers,
                          &rows, &reading.verify, &reading.max_mappings))
        return NULL;
    if (hold_blocks(blocks, namespace, namespace_bytes, hashes, sizes, buffers, rows, PyBUF_STRIDED)) {
        size_t effort = blocks->total_bytes + blocks->count * CALLS_BYTES;
        PyThreadState *thread = release_gil_for(effort);
        size_t count = for_each(read_one, &reading, blocks->count, effort);
        retake_gil(thread);
        bool is_corrupt = count < blocks->count && blocks->each[count].is_corrupt;
        result = Py_BuildValue("nO", (Py_ssize_t)count, is_corrupt ? Py_True : Py_False);
    }
    release_blocks(blocks);
    return result;
}

static PyObject *store_blocks(PyObject *module, PyObject *arguments) {
    struct storing storing = {.index_mutex = PTHREAD_MUTEX_INITIALIZER};
    struct blocks blocks = {0};
    const uint8_t *namespace;
    Py_ssize_t namespace_bytes, keys_bytes, priorities_bytes, candidates_bytes, stamp_bytes;
    PyObject *hashes, *sizes, *buffers, *rows, *outcomes = NULL;
    if (!PyArg_ParseTuple(arguments, "(O&O&sK)(y#O!O!O!O)(y#y#LIIHy#)y#n", parse_directory, &storing.directory,
                          parse_rows, &storing.rows, &storing.slot_prefix, &storing.table_inode, &namespace,
                          &namespace_bytes, &PyList_Type, &hashes, &PyList_Type, &sizes, &PyList_Type, &buffers, &rows,
                          &storing.keys, &keys_bytes, &storing.priorities, &priorities_bytes, &storing.tick,
                          &storing.used, &storing.owner, &storing.retained, &storing.stamp, &stamp_bytes,
                          &storing.candidates, &candidates_bytes, &storing.max_mappings))
        return NULL;
    if (stamp_bytes != STAMP_BYTES || keys_bytes != 8 * PyList_Size(hashes) || priorities_bytes != keys_bytes)
        return PyErr_Format(PyExc_ValueError, "Give a whole stamp, and each block's key and priority.");
    if (hold_blocks(&blocks, namespace, namespace_bytes, hashes, sizes, buffers, rows, PyBUF_STRIDED_RO))
        outcomes = PyByteArray_FromStringAndSize(NULL, blocks.count);
    if (outcomes) {
        storing.blocks = blocks.each;
        storing.num_candidates = candidates_bytes / sizeof(struct candidate);
        storing.outcomes = memset(PyByteArray_AsString(outcomes), MISSING, blocks.count);
        size_t effort = blocks.total_bytes + blocks.count * 2 * CALLS_BYTES;
        PyThreadState *thread = release_gil_for(effort);
        for_each(store_block, &storing, blocks.count, effort);
        retake_gil(thread);
    }
    release_blocks(&blocks);
    return Py_BuildValue("NnO", outcomes, (Py_ssize_t)storing.num_evicted, storing.needs_repair ? Py_True : Py_False);
}

// Files.

// Leave the bytes that were freed in place of the descriptor, or a negated errno.
static bool truncate_one(void *context, size_t index) {
    Py_ssize_t *number = (Py_ssize_t *)context + index;
    struct stat status;
    if (fstat(*number, &status) || ftruncate(*number, 0)) {
        *number = -errno;
        return false;
    }
    drop_mapping(status.st_dev, status.st_ino);
    *number = status.st_blocks * 512;
    return true;
}

static PyObject *truncate_files(PyObject *module, PyObject *arguments) {
    PyObject *fds;
    if (!PyArg_ParseTuple(arguments, "O!", &PyList_Type, &fds))
        return NULL;
    size_t count = PyList_Size(fds);
    Py_ssize_t *numbers = PyMem_New(Py_ssize_t, count);
    if (!numbers)
        return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++) {
        if (!integer_at(fds, i, &numbers[i])) {
            PyMem_Free(numbers);
            return NULL;
        }
    }
    PyThreadState *thread = PyEval_SaveThread();
    size_t num_done = for_each(truncate_one, numbers, count, 0);
    retake_gil(thread);
    size_t num_bytes = 0;
    for (size_t i = 0; i < num_done; i++)
        num_bytes += numbers[i];
    int error = num_done < count ? -numbers[num_done] : 0;
    PyMem_Free(numbers);
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromSize_t(num_bytes);
}

static PyObject *lock_slots(PyObject *module, PyObject *arguments) {
    struct directory directory;
    PyObject *names;
    Py_ssize_t size;
    int is_shared;
    if (!PyArg_ParseTuple(arguments, "O&O!np", parse_directory, &directory, &PyList_Type, &names, &size, &is_shared))
        return NULL;
    Py_ssize_t count = PyList_Size(names);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!text_at(names, i))
            return NULL;
    }
    // Nothing can fail once a file is open, so no descriptor is lost.
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * sizeof(int));
    for (Py_ssize_t i = 0; result && i < count; i++) {
        struct stat status;
        int fd = open_locked(&directory, text_at(names, i), is_shared, size, &status);
        memcpy(PyBytes_AsString(result) + i * sizeof fd, &fd, sizeof fd);
    }
    return result;
}

static PyObject *unlink_names(PyObject *module, PyObject *arguments) {
    struct directory directory;
    PyObject *names, *fds;
    if (!PyArg_ParseTuple(arguments, "O&O!O!", parse_directory, &directory, &PyList_Type, &names, &PyList_Type, &fds))
        return NULL;
    for (Py_ssize_t i = 0, fd; i < PyList_Size(names); i++) {
        const char *name = integer_at(fds, i, &fd) ? text_at(names, i) : NULL;
        if (!name)
            return NULL;
        if (!unlink_own(&directory, name, fd))
            return PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_RETURN_NONE;
}

static PyObject *link_names(PyObject *module, PyObject *arguments) {
    struct directory directory;
    PyObject *sources, *names;
    if (!PyArg_ParseTuple(arguments, "O&O!O!", parse_directory, &directory, &PyList_Type, &sources, &PyList_Type,
                          &names))
        return NULL;
    Py_ssize_t count = 0;
    for (; count < PyList_Size(names); count++) {
        const char *source = text_at(sources, count);
        const char *name = source ? text_at(names, count) : NULL;
        if (!name)
            return NULL;
        if (!link_name(&directory, source, name))
            break;
    }
    return PyLong_FromSsize_t(count);
}

static PyObject *close_files(PyObject *module, PyObject *arguments) {
    PyObject *fds;
    if (!PyArg_ParseTuple(arguments, "O!", &PyList_Type, &fds))
        return NULL;
    for (Py_ssize_t i = 0, fd; i < PyList_Size(fds); i++) {
        if (!integer_at(fds, i, &fd))
            return NULL;
        close_locked(fd);
    }
    Py_RETURN_NONE;
}

static PyObject *extent_of(PyObject *module, PyObject *arguments) {
    struct directory directory;
    const char *name;
    struct stat status;
    if (!PyArg_ParseTuple(arguments, "O&s", parse_directory, &directory, &name))
        return NULL;
    if (!status_of(&directory, name, &status))
        return errno == ENOENT ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
    Py_ssize_t num_bytes = smaller(status.st_size, status.st_blocks * 512);
    return Py_BuildValue("Kn", (unsigned long long)status.st_ino, num_bytes);
}

// The table.

static uint64_t key_at(const char *keys, Py_ssize_t index) {
    uint64_t key;
    memcpy(&key, keys + index * sizeof key, sizeof key);
    return key;
}

static PyObject *find_slots(PyObject *module, PyObject *arguments) {
    struct rows rows;
    const char *keys;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "O&y#", parse_rows, &rows, &keys, &length))
        return NULL;
    Py_ssize_t count = length / sizeof(uint64_t);
    PyObject *result = PyByteArray_FromStringAndSize(NULL, count * sizeof(int64_t));
    if (result)
        find_all_slots(rows, (const uint64_t *)keys, count, (int64_t *)PyByteArray_AsString(result));
    return result;
}

static PyObject *read_history(PyObject *module, PyObject *arguments) {
    struct rows rows;
    const char *keys;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "O&y#", parse_rows, &rows, &keys, &length))
        return NULL;
    PyObject *runs = PyList_New(0);
    long long last = -1;
    for (Py_ssize_t stop = length / sizeof(uint64_t); runs && stop > 0; stop--) {
        if (stop > 8)
            __builtin_prefetch((const void *)rows.each[key_at(keys, stop - 9) & (rows.count - 1)].history);
        long long past = read_past(rows, key_at(keys, stop - 1));
        if (past < 0 || past == last)
            continue;
        last = past;
        PyObject *run = Py_BuildValue("nL", stop, past);
        if (!run || PyList_Append(runs, run))
            Py_CLEAR(runs);
        Py_XDECREF(run);
    }
    if (runs)
        PyList_Reverse(runs);
    return runs;
}

static PyObject *write_history(PyObject *module, PyObject *arguments) {
    struct rows rows;
    const char *keys, *marks;
    Py_ssize_t length, num_marks;
    unsigned int tick;
    if (!PyArg_ParseTuple(arguments, "O&y#y#I", parse_rows, &rows, &keys, &length, &marks, &num_marks, &tick))
        return NULL;
    for (size_t i = 0; i < smaller(length / sizeof(uint64_t), num_marks); i++)
        write_past(rows, key_at(keys, i), marks[i], tick);
    Py_RETURN_NONE;
}

static PyObject *publish_slots(PyObject *module, PyObject *arguments) {
    struct rows rows;
    PyObject *slots;
    const char *keys;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "O&O!y#", parse_rows, &rows, &PyList_Type, &slots, &keys, &length))
        return NULL;
    for (Py_ssize_t i = 0, slot; i < length / (Py_ssize_t)sizeof(uint64_t); i++) {
        if (!integer_at(slots, i, &slot))
            return NULL;
        if (slot < 0 || (size_t)slot >= rows.count)
            return PyErr_Format(PyExc_IndexError, "The table has no slot %zd.", slot);
        publish_slot(rows, slot, key_at(keys, i));
    }
    Py_RETURN_NONE;
}

static PyObject *list_cohorts(PyObject *module, PyObject *arguments) {
    struct rows rows;
    Py_ssize_t start, count, step;
    long long tick, size;
    if (!PyArg_ParseTuple(arguments, "O&nnnLL", parse_rows, &rows, &start, &count, &step, &tick, &size))
        return NULL;
    if (start < 0 || count < 1 || step < 1 || (size_t)(start + (count - 1) * step) >= rows.count)
        return PyErr_Format(PyExc_IndexError, "These rows are outside the table.");
    int64_t *numbers = PyMem_New(int64_t, 3 * count);
    struct cohorts found = {.leaders = numbers, .stops = numbers + count, .slots = numbers + 2 * count};
    PyObject *result;
    if (numbers && find_cohorts(rows, start, count, step, tick, size, &found)) {
        Py_ssize_t length = found.count * sizeof(int64_t);
        Py_ssize_t slots_length = found.count ? found.stops[found.count - 1] * sizeof(int64_t) : 0;
        result = Py_BuildValue("y#y#y#KK", found.leaders, length, found.stops, length, found.slots, slots_length,
                               found.latest_tick, found.charged_bytes);
    } else {
        result = PyErr_NoMemory();
    }
    PyMem_Free(numbers);
    return result;
}

// Mappings.

static void release_capsule(PyObject *capsule) { release_mapping(PyCapsule_GetPointer(capsule, NULL)); }

static PyObject *keep_mapping(PyObject *module, PyObject *arguments) {
    int fd;
    unsigned long long device, inode;
    Py_ssize_t size, limit;
    if (!PyArg_ParseTuple(arguments, "iKKnn", &fd, &device, &inode, &size, &limit))
        return NULL;
    struct stat status = {.st_dev = device, .st_ino = inode, .st_size = size};
    struct mapping *mapping = acquire_mapping(fd, &status, 0);
    if (!mapping) {
        PyThreadState *thread = release_gil_for(size);
        mapping = acquire_mapping(fd, &status, limit);
        retake_gil(thread);
    }
    if (!mapping)
        Py_RETURN_NONE;
    PyObject *owner = PyCapsule_New(mapping, NULL, release_capsule);
    if (!owner) {
        release_mapping(mapping);
        return NULL;
    }
    return Py_BuildValue("KN", (unsigned long long)(uintptr_t)mapping->address, owner);
}

static PyObject *drop_one(PyObject *module, PyObject *arguments) {
    unsigned long long device, inode;
    if (!PyArg_ParseTuple(arguments, "KK", &device, &inode))
        return NULL;
    drop_mapping(device, inode);
    Py_RETURN_NONE;
}

static PyObject *drop_all(PyObject *module, PyObject *nothing) {
    // Unmapping a large pool takes seconds, above all if it frees the memory of deleted files.
    PyThreadState *thread = release_gil_for(mapped_bytes());
    drop_all_mappings();
    retake_gil(thread);
    Py_RETURN_NONE;
}

static PyObject *drop_truncated(PyObject *module, PyObject *arguments) {
    Py_ssize_t num_checks;
    if (!PyArg_ParseTuple(arguments, "n", &num_checks))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    drop_truncated_mappings(num_checks);
    retake_gil(thread);
    Py_RETURN_NONE;
}

// The module.

static PyObject *list_instruction_sets(PyObject *module, PyObject *nothing) {
    const char *const *names = instruction_sets();
    Py_ssize_t count = 0;
    while (names[count])
        count++;
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *name = PyUnicode_FromString(names[i]);
        if (!name || PyList_SetItem(list, i, name))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *use(PyObject *module, PyObject *arguments) {
    const char *name;
    unsigned char num_threads;
    if (!PyArg_ParseTuple(arguments, "sb", &name, &num_threads))
        return NULL;
    if (!use_instruction_set(name))
        return PyErr_Format(PyExc_ValueError, "This processor cannot run %s code.", name);
    use_threads(num_threads);
    Py_RETURN_NONE;
}

static PyObject *limit_threads(PyObject *module, PyObject *arguments) {
    int num_cores;
    if (!PyArg_ParseTuple(arguments, "i", &num_cores))
        return NULL;
    use_quota(num_cores);
    Py_RETURN_NONE;
}

static void before_fork(void) {
    pause_work();
    lock_mappings();
}

static void after_fork_in_parent(void) {
    unlock_mappings();
    resume_work(false);
}

static void after_fork_in_child(void) {
    unlock_mappings();
    resume_work(true);
}

static void set_up(void) {
    use_instruction_set(instruction_sets()[0]);
    resume_work(true);
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static PyMethodDef functions[] = {
    {"checksum", checksum, METH_VARARGS, NULL},
    {"limit_threads", limit_threads, METH_VARARGS, NULL},
    {"measure", measure, METH_VARARGS, NULL},
    {"read_blocks", read_blocks, METH_VARARGS, NULL},
    {"store_blocks", store_blocks, METH_VARARGS, NULL},
    {"truncate", truncate_files, METH_VARARGS, NULL},
    {"lock_slots", lock_slots, METH_VARARGS, NULL},
    {"unlink_names", unlink_names, METH_VARARGS, NULL},
    {"link_names", link_names, METH_VARARGS, NULL},
    {"close_files", close_files, METH_VARARGS, NULL},
    {"extent_of", extent_of, METH_VARARGS, NULL},
    {"find_slots", find_slots, METH_VARARGS, NULL},
    {"read_history", read_history, METH_VARARGS, NULL},
    {"write_history", write_history, METH_VARARGS, NULL},
    {"publish_slots", publish_slots, METH_VARARGS, NULL},
    {"find_cohorts", list_cohorts, METH_VARARGS, NULL},
    {"keep_mapping", keep_mapping, METH_VARARGS, NULL},
    {"drop_mapping", drop_one, METH_VARARGS, NULL},
    {"drop_all_mappings", drop_all, METH_NOARGS, NULL},
    {"drop_truncated_mappings", drop_truncated, METH_VARARGS, NULL},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"use", use, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "SOURCES_CRC", SOURCES_CRC))
        Py_CLEAR(module);
    return module;
}
