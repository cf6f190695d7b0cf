// Two C++ workers. Start each with its rank, in a terminal of its own:
//
//   export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=2
//   RANK=0 build/dev/bin/farcall-hello server
//   RANK=1 build/dev/bin/farcall-hello client

#include <farcall/runtime/runtime.h>

#include <iostream>
#include <string>

namespace {

std::string greet(const std::string& name) { return "Hello, " + name + "!"; }

void call_the_server() {
  using farcall::Tensor;

  const farcall::Value greeting =
      farcall::rpc_sync("server", farcall::builtin("greet"), {"client"});
  std::cout << greeting.as_string() << '\n';

  const Tensor x = Tensor::of<float>({1, 2, 3});
  const farcall::Future sum = farcall::rpc_async("server", farcall::op("add"), {x, x});
  std::cout << "x + x =";
  for (const float element : sum.wait().as_tensor().to_vector<float>()) std::cout << ' ' << element;
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::string name = argc == 2 ? argv[1] : "";
  if (name != "server" && name != "client") {
    std::cerr << "usage: farcall-hello server|client\n";
    return 2;
  }
  farcall::define_builtin("greet", greet);
  farcall::init_rpc(name);
  if (name == "client") call_the_server();
  farcall::shutdown();  // Serves until the other is done too.
}
