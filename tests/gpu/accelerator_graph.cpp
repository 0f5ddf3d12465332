// Gives torch.accelerator.Graph a backend for CUDA, which PyTorch 2.14 still lacks.
#include <ATen/core/GraphImplInterface.h>
#include <ATen/cuda/CUDAGraph.h>

namespace at {
namespace {

class Graph : public GraphImplInterface {
public:
    explicit Graph(const GraphImplArgs &args) : graph_(args.keep_graph) {}
    void capture_begin(MempoolId_t pool, GraphCaptureMode /*mode*/) override {
        graph_.capture_begin(pool);
    }
    void capture_end() override { graph_.capture_end(); }
    void instantiate() override { graph_.instantiate(); }
    void replay() override { graph_.replay(); }
    void reset() override { graph_.reset(); }
    MempoolId_t pool() const override { return graph_.pool(); }
    void enable_debug_mode() override {}
    void debug_dump(const std::string & /*path*/) override {}

private:
    mutable cuda::CUDAGraph graph_;
};

} // namespace

REGISTER_GRAPH_IMPL(CUDA, Graph)

} // namespace at
