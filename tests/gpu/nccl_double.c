/* A test double of NCCL for groups of one rank, so that PyTorch's own ProcessGroupNCCL runs on the
 * double of CUDA's runtime. A collective of one rank is a copy, and a rank may send to itself
 * inside a group. As in NCCL, nothing in a group moves until the group ends. */
#include <nccl.h>
#include <stdbool.h>
#include <stdlib.h>

enum { MOST_IN_GROUP = 64 };

typedef struct transfer {
    const void *from; /* NULL for a receive that has no send yet */
    void *to;         /* and the other way round */
    size_t bytes;
    cudaStream_t stream;
} transfer;

static _Thread_local int group_depth;
static _Thread_local transfer transfers[MOST_IN_GROUP];
static _Thread_local size_t transfer_count;

static size_t size_of(ncclDataType_t type) {
    if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) {
        return 8;
    }
    if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) {
        return 4;
    }
    return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
}

ncclResult_t ncclGroupStart(void) {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    bool is_matched = true;
    if (--group_depth == 0) {
        for (const transfer *each = transfers; each < transfers + transfer_count; each++) {
            is_matched = is_matched && each->from && each->to;
            if (is_matched) {
                cudaMemcpyAsync(each->to, each->from, each->bytes, cudaMemcpyDefault, each->stream);
            }
        }
        transfer_count = 0;
    }
    return is_matched ? ncclSuccess : ncclInvalidUsage;
}

/* A send meets the first receive that has none, and a receive the first such send. */
static ncclResult_t post(const void *from, void *to, size_t count, ncclDataType_t type,
                         cudaStream_t stream) {
    const size_t bytes = count * size_of(type);
    size_t at = from && to ? transfer_count : 0;
    while (at < transfer_count && (from ? transfers[at].from : transfers[at].to)) {
        at++;
    }
    if (!bytes || at == MOST_IN_GROUP) {
        return bytes ? ncclInternalError : ncclSuccess;
    }
    if (at == transfer_count) {
        transfers[transfer_count++] = (transfer){.bytes = bytes, .stream = stream};
    }
    if (transfers[at].bytes != bytes) {
        return ncclInvalidUsage;
    }
    transfers[at].from = from ? from : transfers[at].from;
    transfers[at].to = to ? to : transfers[at].to;
    ncclGroupStart();
    return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    (void)op, (void)comm;
    return post(sendbuff, recvbuff, count, datatype, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    return ncclAllReduce(sendbuff, recvbuff, recvcount, datatype, op, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return ncclAllReduce(sendbuff, recvbuff, sendcount, datatype, ncclSum, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    return root ? ncclInvalidArgument
                : ncclAllGather(sendbuff, recvbuff, count, datatype, comm, stream);
}

ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buff, buff, count, datatype, root, comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    (void)comm;
    return peer ? ncclInvalidArgument : post(sendbuff, NULL, count, datatype, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    (void)comm;
    return peer ? ncclInvalidArgument : post(NULL, recvbuff, count, datatype, stream);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    *uniqueId = (ncclUniqueId){{1}};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    (void)commId, (void)config;
    *comm = nranks == 1 && rank == 0 ? malloc(1) : NULL;
    return *comm ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    *asyncError = ncclSuccess;
    return comm ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return comm ? ncclSuccess : ncclInvalidArgument; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    free(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }
