// Reading a model's files into memory and verifying them, as runtime/format/contents.py does.
//
// onnxruntime would map the files. Overwriting one would then change the weights of a running
// model, and truncating it would kill the process.
#pragma once

#include "files/checksums.h"
#include "files/metadata.h"
#include "files/whole_files.h"

namespace ssmrt::files {

class ModelFiles {
 public:
  // Reads the graph of an ONNX file or an exported folder. Throws FileError or Unsupported.
  explicit ModelFiles(const std::filesystem::path& path);

  // Reads the side files, and compares each weight with its checksum.
  void read_weights();

  std::filesystem::path path, folder;  // the ONNX file, and where its side files are
  Contents graph;
  Metadata metadata;
  bool uses_our_ops = false;
  std::map<std::string, Contents> side_files;  // by the names that the graph gives them

 private:
  // Its bytes are in the graph, or in the side file once that is read.
  struct Weight : CheckedWeight {
    std::string side_file;
    uint64_t offset = 0, length = UINT64_MAX;  // by default, to the end of the side file
  };

  void add_weights(std::string_view graph_message, int depth);
  void add_weight(std::string_view tensor_message);
  std::filesystem::path find_side_file(const std::string& name) const;

  std::vector<Weight> weights_;
};

}  // namespace ssmrt::files
