#include "../common/cpu_machine.hpp"
#include "train.hpp"

int main(int argc, char** argv) { return examples::run<examples::CpuMachine>(argc, argv); }
